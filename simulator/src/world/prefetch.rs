//! With thousands of hosts, nearly all time goes to waiting for memory. The queue of messages says
//! which hosts come next, so their memory is requested ahead.

use super::{Arrival, World};

/// How many messages ahead each step of a chain of pointers is requested.
const FAR: usize = 8;
const NEAR: usize = 3;
/// Fewer hosts fit the processor's cache, and requests would only cost time.
const HOSTS_MIN: usize = 64;

impl World<'_> {
    pub(super) fn prefetch(&self, queue: usize) {
        if self.hosts.len() < HOSTS_MIN {
            return;
        }
        if let Some((_, host, arrival)) = self.messages[queue].get(FAR) {
            request(&self.hosts[*host as usize]);
            if let Arrival::ToSource(wire, _) | Arrival::ToLeecher(wire, _) | Arrival::Block { wire, .. } =
                arrival
            {
                request(&self.wires[*wire as usize]);
            }
        }
        if let Some((_, host, arrival)) = self.messages[queue].get(NEAR) {
            let host = &self.hosts[*host as usize];
            request(&host.wires[..host.wires.len().min(32)]);
            if let Some(transfer) = &host.transfer {
                transfer.visit_busy_memory(!matches!(arrival, Arrival::ToSource(..)), request_range);
            }
        }
    }
}

fn request<T: ?Sized>(value: &T) {
    request_range(std::ptr::from_ref(value).addr(), size_of_val(value));
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn request_range(address: usize, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    for line in (address & !63..address + bytes).step_by(64) {
        // SAFETY: every x86-64 has SSE, and a prefetch reads nothing, whatever its address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(line)) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn request_range(_address: usize, _bytes: usize) {}
