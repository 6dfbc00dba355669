//! A tab: its pages, actions and static files.

use std::{collections::BTreeMap, fs, io, path::Path, pin::Pin, sync::Arc};

use axum::body::{Body, Bytes};
use serde::Serialize;

use crate::{Problem, Request};

pub(crate) type Pending<T> = Pin<Box<dyn Future<Output = Result<T, Problem>> + Send>>;

/// Pages under `/NAME`, and files under `/static/NAME/`. A tab without pages is a static folder.
///
/// A route is the rest of the path: `""` for the tab's first page, or such as `"{id}/details"`. Links in a page
/// are relative to the UI's root, as in `static/NAME/style.css`, and so also work behind a proxy.
pub struct Tab {
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) files: BTreeMap<String, Bytes>,
    routes: Vec<Route>,
    /// Routes for plain text that is sent while it is read.
    pub(crate) streams: Vec<(String, Opener)>,
    /// A tab that is attached later may take its name.
    pub(crate) gives_way: bool,
}

type Opener = Box<dyn Fn(Request) -> Pending<Body> + Send + Sync>;

struct Route {
    pattern: String,
    kind: Kind,
    /// The flag asks a page for its JSON.
    handler: Box<dyn Fn(Request, bool) -> Pending<Vec<u8>> + Send + Sync>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Page,
    Text,
    Action,
}

impl Tab {
    /// `title` is what the menu shows.
    pub fn new(name: impl Into<String>, title: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            title: title.into(),
            files: BTreeMap::new(),
            routes: Vec::new(),
            streams: Vec::new(),
            gives_way: false,
        }
    }

    /// Adds a page. What `load` gives is served as JSON at the page's path plus `/json`, and `render` turns it
    /// into the HTML inside the page's frame. An open page loads again each second.
    ///
    /// The HTML is used as it is, so make it with templates that escape, such as `maud`. Browsers are told to
    /// refuse inline scripts and styles: put those in files.
    pub fn page<T, L, H>(
        self,
        route: &str,
        load: impl Fn(Request) -> L + Send + Sync + 'static,
        render: impl Fn(&T, &Request) -> H + Send + Sync + 'static,
    ) -> Self
    where
        T: Serialize,
        L: Future<Output = Result<T, Problem>> + Send + 'static,
        H: Into<String>,
    {
        let render = Arc::new(render);
        self.route(route, Kind::Page, move |request, wants_json| {
            let (loading, render) = (load(request.clone()), render.clone());
            Box::pin(async move {
                match loading.await? {
                    data if wants_json => {
                        serde_json::to_vec(&data).map_err(|error| Problem::unavailable(error.to_string()))
                    }
                    data => Ok(render(&data, &request).into().into_bytes()),
                }
            })
        })
    }

    /// Adds a route that is served as plain text.
    pub fn text<L>(self, route: &str, load: impl Fn(Request) -> L + Send + Sync + 'static) -> Self
    where
        L: Future<Output = Result<Vec<u8>, Problem>> + Send + 'static,
    {
        self.route(route, Kind::Text, move |request, _| Box::pin(load(request)))
    }

    /// Adds a route that changes state. It takes a POST with the header `Authorization: Bearer TOKEN`.
    /// `<button data-post="NAME/ROUTE">` in a page sends that, and asks for the token if need be.
    pub fn action<A>(self, route: &str, act: impl Fn(Request) -> A + Send + Sync + 'static) -> Self
    where
        A: Future<Output = Result<(), Problem>> + Send + 'static,
    {
        self.route(route, Kind::Action, move |request, _| {
            let acting = act(request);
            Box::pin(async { acting.await.map(|()| Vec::new()) })
        })
    }

    /// Adds a static file. Its type follows from the name's extension.
    pub fn file(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), bytes.into().into());
        self
    }

    /// Reads the files in a folder, and in those below it, as static files. Symlinks are left out.
    pub fn folder(mut self, path: impl AsRef<Path>) -> io::Result<Self> {
        let mut folders = vec![(path.as_ref().to_owned(), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let (name, kind) = (format!("{prefix}{}", entry.file_name().display()), entry.file_type()?);
                if kind.is_dir() {
                    folders.push((entry.path(), name + "/"));
                } else if kind.is_file() {
                    self = self.file(name, fs::read(entry.path())?);
                }
            }
        }
        Ok(self)
    }

    fn route(
        mut self,
        pattern: &str,
        kind: Kind,
        handler: impl Fn(Request, bool) -> Pending<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        self.routes.push(Route {
            pattern: pattern.trim_matches('/').into(),
            kind,
            handler: Box::new(handler),
        });
        self
    }

    pub(crate) fn is_in_menu(&self) -> bool {
        self.routes.iter().any(|route| route.kind == Kind::Page && route.pattern.is_empty())
    }

    /// Starts the first route of this kind that fits the path's segments.
    pub(crate) fn call(
        &self,
        kind: Kind,
        segments: &[String],
        request: &Request,
        wants_json: bool,
    ) -> Option<Pending<Vec<u8>>> {
        self.routes
            .iter()
            .filter(|route| route.kind == kind)
            .find_map(|route| Some((route.handler)(fit(&route.pattern, segments, request)?, wants_json)))
    }

    pub(crate) fn open_stream(&self, segments: &[String], request: &Request) -> Option<Pending<Body>> {
        self.streams.iter().find_map(|(pattern, open)| Some(open(fit(pattern, segments, request)?)))
    }
}

/// The request with the parameters of this route, if the path's segments fit that.
fn fit(pattern: &str, segments: &[String], request: &Request) -> Option<Request> {
    let parts = Vec::from_iter(pattern.split_terminator('/'));
    let mut parameters = Vec::new();
    for (part, segment) in parts.iter().zip(segments) {
        match part.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
            Some(name) => parameters.push((name.to_owned(), segment.clone())),
            None if part == segment => {}
            None => return None,
        }
    }
    (parts.len() == segments.len()).then(|| Request { parameters, ..request.clone() })
}
