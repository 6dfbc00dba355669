//! Reads the rest of one HTTP object in ranges, over several connections.

use std::{ops::Range, sync::Arc, time::Instant};

use reqwest::{
    Response, StatusCode, Url,
    header::{HeaderName, HeaderValue},
};
use strew_protocol::{Invalid, invalid};

use super::{
    client::{self, Client, Secrets, shown},
    downloads::{Download, Downloads, Pace, Sink},
    retry::{Backoff, Failure},
};

/// An object at the server that has answered for it, after any redirects.
pub struct Ranges {
    pub client: Arc<Client>,
    pub url: Url,
    pub secrets: Option<Secrets>,
    pub size: u64,
    /// Every answer must carry it. Bytes that never change need none.
    pub validator: Option<(HeaderName, HeaderValue)>,
}

impl Ranges {
    /// Some links work only once, and some servers take one connection from a client.
    pub async fn are_served(&self) -> bool {
        self.ask(&(self.size - 1..self.size)).await.is_ok()
    }

    pub fn read_from(self: Arc<Self>, mut start: u64, pace: &Pace) -> Downloads {
        let sizes = pace.clone();
        let next = move || {
            let range = start..self.size.min(start.saturating_add(sizes.range_bytes()));
            start = range.end;
            let ranges = self.clone();
            let len = Some(range.end - range.start).filter(|&len| len > 0)?;
            Some(Download::new(Some(len), async move |sink| ranges.download(range, &sink).await))
        };
        Downloads::new(Box::new(std::iter::from_fn(next)), pace.clone())
    }

    /// It gives up when another mirror would be worth a try.
    async fn download(&self, mut rest: Range<u64>, sink: &Sink) -> Result<(), Invalid> {
        let history = &self.client.history;
        let mut backoff = Backoff::default();
        while !rest.is_empty() {
            let start = rest.start;
            let Err(failure) = self.read(&mut rest, sink).await else { break };
            if rest.start > start {
                backoff = Backoff::default();
            } else if backoff.has_waited_long(history) {
                return Err(failure.why());
            }
            backoff.wait(history, &shown(&self.url), failure).await?;
        }
        Ok(())
    }

    async fn read(&self, rest: &mut Range<u64>, sink: &Sink) -> Result<(), Failure> {
        let asked_at = Instant::now();
        let response = self.ask(rest).await.inspect_err(|failure| {
            if let Failure::Temporary { .. } = failure {
                sink.pace.count_refusal();
            }
        })?;
        let _open = sink.pace.count_answer(asked_at);
        sink.put_range(response, rest).await
    }

    async fn ask(&self, range: &Range<u64>) -> Result<Response, Failure> {
        let headers = client::range(range.start, Some(range.end - 1));
        let response = self.client.get(&self.url, &headers, self.secrets.as_ref()).await?.response;
        let is_same = self.validator.as_ref().is_none_or(|(name, value)| {
            response.headers().get(name) == Some(value) && shown(response.url()) == shown(&self.url)
        });
        if !is_same
            || response.status() != StatusCode::PARTIAL_CONTENT
            || client::start_and_size(&response) != Some((range.start, Some(self.size)))
        {
            invalid!("the server does not give that range of the same object");
        }
        Ok(response)
    }
}
