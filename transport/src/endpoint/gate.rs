//! Counts an endpoint's handshakes and connections, so that no one address can take them all.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use strew_protocol::lock;

pub const HANDSHAKES_MAX: usize = 16_384;
/// Beyond this many handshakes, a client must first show that its address is not forged.
const UNPROVEN_MAX: usize = 128;
/// Many nodes may share an address behind NAT.
const ADDRESS_MAX: Count = Count { seats: 8192, handshakes: 256 };

#[derive(Clone)]
pub struct Gate {
    books: Arc<Mutex<Books>>,
    seats_max: usize,
}

#[derive(Default)]
struct Books {
    all: Count,
    by_address: HashMap<IpAddr, Count>,
}

#[derive(Default)]
struct Count {
    seats: usize,
    handshakes: usize,
}

/// Counts one connection until it is dropped.
pub struct Seat {
    gate: Gate,
    address: IpAddr,
    is_shaking: bool,
}

impl Gate {
    pub fn new(seats_max: usize) -> Self {
        Self { books: Arc::default(), seats_max }
    }

    pub fn wants_proof(&self) -> bool {
        lock(&self.books).all.handshakes >= UNPROVEN_MAX
    }

    pub fn admit(&self, address: IpAddr) -> Option<Seat> {
        let Books { all, by_address } = &mut *lock(&self.books);
        let reaches =
            |count: &Count, max: &Count| count.seats >= max.seats || count.handshakes >= max.handshakes;
        if reaches(all, &Count { seats: self.seats_max, handshakes: HANDSHAKES_MAX })
            || by_address.get(&address).is_some_and(|own| reaches(own, &ADDRESS_MAX))
        {
            return None;
        }
        for count in [all, by_address.entry(address).or_default()] {
            (count.seats, count.handshakes) = (count.seats + 1, count.handshakes + 1);
        }
        Some(Seat { gate: self.clone(), address, is_shaking: true })
    }
}

impl Seat {
    pub(super) fn end_handshake(&mut self) {
        self.give_back(0);
    }

    fn give_back(&mut self, seats: usize) {
        let handshakes = usize::from(std::mem::take(&mut self.is_shaking));
        let Books { all, by_address } = &mut *lock(&self.gate.books);
        for count in [Some(all), by_address.get_mut(&self.address)].into_iter().flatten() {
            (count.seats, count.handshakes) = (count.seats - seats, count.handshakes - handshakes);
        }
        if by_address.get(&self.address).is_some_and(|own| own.seats == 0) {
            by_address.remove(&self.address);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.give_back(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_seat() {
        let (gate, flooder, other) = (Gate::new(9000), [10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        let mut seats: Vec<_> = std::iter::from_fn(|| gate.admit(flooder)).collect();
        assert_eq!((seats.len(), gate.wants_proof(), gate.admit(other).is_some()), (256, true, true));
        seats.iter_mut().for_each(Seat::end_handshake);
        let settled = |address| gate.admit(address).map(|mut seat| (seat.end_handshake(), seat).1);
        seats.extend(std::iter::from_fn(|| settled(flooder)));
        assert_eq!(seats.len(), 8192);
        seats.extend(std::iter::from_fn(|| settled(other)));
        assert_eq!(seats.len(), 9000);
        seats.clear();
        assert!(lock(&gate.books).by_address.is_empty() && !gate.wants_proof());
    }
}
