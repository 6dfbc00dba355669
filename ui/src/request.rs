//! What a page is asked, and how it refuses.

use axum::http::StatusCode;

/// One request to a page or an action.
#[derive(Debug, Clone)]
pub struct Request {
    pub(crate) path: String,
    /// The route's parameters come first, so that a query cannot replace them.
    pub(crate) parameters: Vec<(String, String)>,
    pub(crate) query: Vec<(String, String)>,
}

/// Why a request has no answer. The text is shown to the user, as text.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Problem {
    pub(crate) status: StatusCode,
    pub(crate) text: String,
}

impl Request {
    /// A `{name}` in the route, or else a value in the query. It is decoded, and comes from the client.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters
            .iter()
            .chain(&self.query)
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    /// A link to this page, with these values set in its query. An empty value is left out.
    pub fn link(&self, changes: &[(&str, &str)]) -> String {
        let kept = self.query.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let kept = kept.filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
        let pairs = kept.chain(changes.iter().copied()).filter(|(_, value)| !value.is_empty());
        match form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish() {
            query if query.is_empty() => self.path.clone(),
            query => format!("{}?{query}", self.path),
        }
    }
}

impl Problem {
    /// Status 400.
    pub fn bad_request(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    /// Status 404.
    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, text)
    }

    /// Status 503.
    pub fn unavailable(text: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, text)
    }

    pub(crate) fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }
}
