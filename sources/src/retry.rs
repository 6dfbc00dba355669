//! When to try again, and when to give up.

use std::{
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use strew_protocol::{Invalid, lock};
use tracing::warn;

/// Every request gets this many tries in a row. A source that has never served anything gets no more,
/// since its address is probably mistyped.
const TRIES_MIN: u32 = 6;
/// An outage may last as long as the download has so far, within these limits.
const OUTAGE_MIN: Duration = Duration::from_secs(90);
const OUTAGE_MAX: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(8);
/// The longest that a server may ask us to wait. Hugging Face counts in windows of five minutes.
const ASKED_PAUSE_MAX: Duration = Duration::from_secs(600);

pub enum Failure {
    Permanent(Invalid),
    Temporary { why: Invalid, asked_pause: Option<Duration> },
}

/// What all requests to one source share.
#[derive(Default)]
pub struct History {
    first_success: OnceLock<Instant>,
    /// Many downloads fail together, and one warning speaks for all of them.
    quiet_until: Mutex<Option<Instant>>,
}

/// The failures of one request since it last made progress.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    first_failure: Option<Instant>,
}

impl Failure {
    pub fn temporary(why: Invalid) -> Self {
        Self::Temporary { why, asked_pause: None }
    }

    pub fn map(self, reword: impl FnOnce(Invalid) -> String) -> Self {
        match self {
            Self::Permanent(why) => Self::Permanent(Invalid(reword(why))),
            Self::Temporary { why, asked_pause } => {
                Self::Temporary { why: Invalid(reword(why)), asked_pause }
            }
        }
    }

    pub fn why(self) -> Invalid {
        let (Self::Permanent(why) | Self::Temporary { why, .. }) = self;
        why
    }
}

impl From<Invalid> for Failure {
    fn from(why: Invalid) -> Self {
        Self::Permanent(why)
    }
}

impl History {
    pub fn record_success(&self) {
        self.first_success.get_or_init(Instant::now);
    }
}

impl Backoff {
    /// Returns when it is time to try `name` again, or fails with the cause.
    pub async fn wait(&mut self, history: &History, name: &str, failure: Failure) -> Result<(), Invalid> {
        let Failure::Temporary { why, asked_pause } = failure else { return Err(failure.why()) };
        let now = Instant::now();
        let Some(pause) = self.next_pause(now, history.first_success.get().copied(), asked_pause) else {
            return Err(why);
        };
        {
            let mut quiet_until = lock(&history.quiet_until);
            if quiet_until.is_none_or(|until| until <= now) {
                *quiet_until = Some(now + pause);
                warn!("{name}: {why}; trying again in {:.1} s", pause.as_secs_f64());
            }
        }
        tokio::time::sleep(pause).await;
        Ok(())
    }

    /// Whether the failures have lasted longer than the download had before them, or a minute.
    pub fn has_waited_long(&self, history: &History) -> bool {
        let Some((first_failure, first_success)) = self.first_failure.zip(history.first_success.get()) else {
            return false;
        };
        first_failure.elapsed() >= first_failure.duration_since(*first_success).min(OUTAGE_MIN * 2 / 3)
    }

    /// Counts a failure. `None` means to give up.
    fn next_pause(
        &mut self,
        now: Instant,
        first_success: Option<Instant>,
        asked_pause: Option<Duration>,
    ) -> Option<Duration> {
        let first_failure = *self.first_failure.get_or_insert(now);
        let own_pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures)).min(PAUSE_MAX);
        let pause = own_pause.max(asked_pause.unwrap_or_default());
        self.failures += 1;
        let outage_max = first_success
            .map(|first_success| first_failure.duration_since(first_success).clamp(OUTAGE_MIN, OUTAGE_MAX));
        let may_go_on = self.failures < TRIES_MIN || now - first_failure < outage_max.unwrap_or_default();
        (may_go_on && pause <= ASKED_PAUSE_MAX).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long a source that stays down is tried, if it had served for this many seconds.
    fn seconds_tried(served: Option<u64>, asked_pause: Option<u64>) -> u64 {
        let start = Instant::now();
        let outage = start + Duration::from_secs(served.unwrap_or(0));
        let mut backoff = Backoff::default();
        let mut now = outage;
        while let Some(pause) =
            backoff.next_pause(now, served.map(|_| start), asked_pause.map(Duration::from_secs))
        {
            now += pause;
        }
        (now - outage).as_secs()
    }

    #[test]
    fn a_longer_download_waits_out_a_longer_outage() {
        assert_eq!(seconds_tried(None, None), 7);
        assert_eq!(seconds_tried(Some(0), None), 95);
        assert_eq!(seconds_tried(Some(200), None), 207);
        assert_eq!(seconds_tried(Some(5 * 3600), None), 607);
    }

    #[test]
    fn a_server_sets_the_pause_up_to_a_limit() {
        assert_eq!(seconds_tried(None, Some(300)), 5 * 300);
        assert_eq!(seconds_tried(Some(10), Some(601)), 0);
    }
}
