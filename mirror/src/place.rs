//! Asks for ranges of one object, for a node or for the tracker on a node's behalf.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use reqwest::{Response, StatusCode, Url};
use strew_protocol::{Invalid, invalid};
use strew_sources::{
    client::{self, Client, Secrets},
    retry::Failure,
};

/// Two nodes and the tracker may each take this long to find that they have no route, and a client waits 10 s.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Place {
    url: Url,
    secrets: Option<Secrets>,
}

pub struct RangeBody {
    response: Response,
    /// Where in the object the next chunk begins.
    position: u64,
    /// The server has ignored the range.
    pub is_whole: bool,
    /// Where the redirects have led. Further ranges go there at once, and so count against no rate limit.
    pub place: Place,
}

pub enum OpenError {
    /// No answer has come.
    Unreachable(Invalid),
    Refused(Failure),
}

pub fn http_client() -> Result<Client, Invalid> {
    Client::with_builder(|| client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT))
}

impl Place {
    pub fn new(url: Url, authorization: Option<&str>) -> Self {
        let secrets = authorization.and_then(|value| Secrets::authorization(&url, value));
        Self { url, secrets }
    }

    /// The server's own words are left out of errors, since they may quote a token.
    pub async fn open(&self, client: &Client, range: &Range<u64>, size: u64) -> Result<RangeBody, OpenError> {
        let headers = client::range(range.start, Some(range.end - 1));
        let unreachable = |failure: Failure| OpenError::Unreachable(failure.why());
        let reply = client.request(&self.url, &headers, self.secrets.as_ref()).await.map_err(unreachable)?;
        let reply = client.follow(reply, &headers).await.map_err(unreachable)?;
        let response = reply.response;
        let Some((position, found_size)) = client::start_and_size(&response) else {
            return Err(OpenError::Refused(client::refusal(&response, None)));
        };
        if position > range.start || found_size.is_some_and(|found| found != size) {
            let why = Invalid("the server gives another range or size than it has named".into());
            return Err(OpenError::Refused(why.into()));
        }
        let place = Self { url: response.url().clone(), secrets: reply.secrets };
        Ok(RangeBody { is_whole: response.status() == StatusCode::OK, response, position, place })
    }
}

impl RangeBody {
    /// The next bytes of `rest`, which shrinks by them. It must not be empty.
    pub async fn next(&mut self, rest: &mut Range<u64>) -> Result<Bytes, Failure> {
        loop {
            let Some(chunk) = self.response.chunk().await.map_err(client::broken)? else {
                return Err(Failure::temporary(Invalid("the reply ended early".into())));
            };
            let chunk_start = self.position;
            self.position += chunk.len() as u64;
            if self.position > rest.start {
                let end = self.position.min(rest.end);
                let bytes = chunk.slice((rest.start - chunk_start) as usize..(end - chunk_start) as usize);
                rest.start = end;
                return Ok(bytes);
            }
        }
    }

    pub async fn read_all(&mut self, mut rest: Range<u64>) -> Result<Vec<u8>, Failure> {
        const SKIPPED_BYTES_MAX: u64 = 16 << 20;
        if rest.start - self.position > SKIPPED_BYTES_MAX {
            invalid!("the server gives no ranges, so only a node with a route to it can download this");
        }
        let mut bytes = Vec::new();
        while !rest.is_empty() {
            bytes.extend_from_slice(&self.next(&mut rest).await?);
        }
        Ok(bytes)
    }
}

impl OpenError {
    pub fn why(self) -> Invalid {
        match self {
            Self::Unreachable(why) => why,
            Self::Refused(failure) => failure.why(),
        }
    }
}
