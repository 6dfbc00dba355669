//! The task that sends one connection's packets, and keeps its timers.

use std::{
    cell::RefCell,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn_proto::{ConnectionError, ConnectionHandle, Transmit};
use strew_protocol::lock;
use tokio::time;

use super::{Socket, congestion::Pacer, connection::Shared};

/// Other tasks get to run after this many batches.
const TURN_BATCHES: usize = 4;

thread_local! {
    /// One for all connections, so that it stays in the CPU's cache.
    static BATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct Sender {
    shared: Arc<Shared>,
    socket: Socket,
    handle: ConnectionHandle,
    pacer: Pacer,
}

enum Step {
    Sent,
    /// The socket's queue is full.
    MustWait(Transmit, Vec<u8>),
    Paced(Instant),
    /// With the next timeout.
    Idle(Option<Instant>),
    Ended,
}

pub async fn run(shared: Arc<Shared>, socket: Socket, handle: ConnectionHandle) {
    let mut sender = Sender { shared, socket, handle, pacer: Pacer::new(Instant::now()) };
    let mut timer = pin!(time::sleep(Duration::ZERO));
    let mut batches = 0;
    loop {
        match BATCH.with_borrow_mut(|batch| sender.step(batch)) {
            Step::Sent => {
                batches += 1;
                if batches % TURN_BATCHES == 0 {
                    tokio::task::yield_now().await;
                }
            }
            Step::MustWait(transmit, batch) => sender.socket.udp().send_in_turn(&transmit, &batch).await,
            Step::Paced(until) => time::sleep_until(until.into()).await,
            Step::Idle(None) => sender.shared.has_work.notified().await,
            Step::Idle(Some(timeout)) => {
                batches = 0;
                // Nearly every packet puts the timeout off. Waking too early now and then costs less.
                if timer.is_elapsed() || timer.deadline() > timeout.into() {
                    timer.as_mut().reset(timeout.into());
                }
                tokio::select! {
                    biased;
                    () = sender.shared.has_work.notified() => {}
                    () = &mut timer => {}
                }
            }
            Step::Ended => return,
        }
    }
}

impl Sender {
    fn step(&mut self, batch: &mut Vec<u8>) -> Step {
        let udp = self.socket.udp();
        let now = Instant::now();
        let mut state = lock(&self.shared.state);
        if state.quic.poll_timeout().is_some_and(|timeout| timeout <= now) {
            state.quic.handle_timeout(now);
        }
        self.shared.wake_users(&mut state);
        if let Some(event) = state.quic.poll_endpoint_events() {
            drop(state);
            let has_ended = event.is_drained();
            self.socket.handle_event(self.handle, event);
            return if has_ended { Step::Ended } else { Step::Sent };
        }
        let window = state.quic.congestion_state().metrics().congestion_window;
        if let Some(until) = self.pacer.wait_until(window, state.quic.rtt(), now)
            && !state.quic.is_closed()
        {
            return Step::Paced(until);
        }
        batch.clear();
        let packet_bytes = state.quic.current_mtu();
        // The window is checked only between batches, so a narrow one needs small ones.
        let packets = udp.batch_packets(packet_bytes).min((window / u64::from(packet_bytes)).max(2) as usize);
        let Some(transmit) = state.quic.poll_transmit(now, packets, batch) else {
            return Step::Idle(state.quic.poll_timeout());
        };
        drop(state);
        self.pacer.count(transmit.size);
        if udp.try_send(&transmit, batch) { Step::Sent } else { Step::MustWait(transmit, batch.clone()) }
    }
}

impl Drop for Sender {
    /// The runtime may end before the connection does, and nobody must wait for it then.
    fn drop(&mut self) {
        let mut state = self.shared.change();
        self.shared.wake_users(&mut state);
        self.shared.end(&mut state, ConnectionError::LocallyClosed);
    }
}
