//! Serves on a thread of its own, so that rendering never holds up a transfer. Internal to strew.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
    time::Duration,
};

use axum::{Router, body::Body};
use futures_util::Stream;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{runtime, sync::Semaphore, time};

use crate::{
    Problem, Request, Tab, Ui,
    guard::Guard,
    layout,
    routes::{self, Site},
    tab::Pending,
};

/// On each port. More wait their turn.
const CONNECTIONS_MAX: usize = 256;
const HEAD_BYTES_MAX: usize = 64 << 10;
const HEAD_PATIENCE: Duration = Duration::from_secs(10);
/// After this long a connection is asked to end.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(60);
/// Its last response then has this long, which is enough for a log of 64 MiB at 1 Mbit/s.
const LAST_RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Config {
    pub title: String,
    /// It starts and ends with `/`.
    pub base: String,
    pub token: String,
}

#[derive(Clone)]
pub struct Probes {
    pub(crate) metrics: Arc<dyn Fn() -> Pending<String> + Send + Sync>,
    pub(crate) ready: Arc<dyn Fn() -> Pending<()> + Send + Sync>,
}

impl Probes {
    pub fn new<M, R>(
        metrics: impl Fn() -> M + Send + Sync + 'static,
        ready: impl Fn() -> R + Send + Sync + 'static,
    ) -> Self
    where
        M: Future<Output = Result<String, Problem>> + Send + 'static,
        R: Future<Output = Result<(), Problem>> + Send + 'static,
    {
        Self { metrics: Arc::new(move || Box::pin(metrics())), ready: Arc::new(move || Box::pin(ready())) }
    }
}

/// As [`Tab::text`], for more than should be in memory at once. An error among the parts cuts the response off, so
/// that no client takes it for whole.
pub fn with_stream<L, S>(
    mut tab: Tab,
    route: &str,
    open: impl Fn(Request) -> L + Send + Sync + 'static,
) -> Tab
where
    L: Future<Output = Result<S, Problem>> + Send + 'static,
    S: Stream<Item = Result<Vec<u8>, Problem>> + Send + 'static,
{
    let open = move |request| -> Pending<Body> {
        let opening = open(request);
        Box::pin(async { opening.await.map(Body::from_stream) })
    };
    tab.streams.push((route.into(), Box::new(open)));
    tab
}

/// For a built-in tab that version 0.1 did not have: a program may be using its name for a tab of its own.
pub fn giving_way(mut tab: Tab) -> Tab {
    tab.gives_way = true;
    tab
}

/// The UI starts with the tabs that `prepare` attaches, and lasts as long as the process.
pub fn serve_ui(
    listener: TcpListener,
    Config { title, base, token }: Config,
    probes: Probes,
    prepare: impl FnOnce(&Ui),
) -> io::Result<Ui> {
    let mut address = listener.local_addr()?;
    let guard = Guard::new(&token, address);
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let ui = Ui { url: format!("http://{address}{base}"), tabs: Arc::default() };
    prepare(&ui);
    spawn(
        listener,
        routes::site(Site { ui: ui.clone(), title, base, guard, assets: layout::assets(), probes }),
    )?;
    Ok(ui)
}

/// Only `/metrics`, `/healthz` and `/readyz`, for anyone.
pub fn serve_probes(listener: TcpListener, probes: Probes) -> io::Result<()> {
    spawn(listener, routes::probes(probes))
}

fn spawn(listener: TcpListener, router: Router) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4).build()?;
    let listener = {
        let _inside = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    std::thread::Builder::new()
        .name("web".into())
        .spawn(move || runtime.block_on(accept(listener, router)))
        .map(drop)
}

async fn accept(listener: tokio::net::TcpListener, router: Router) {
    let room = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEAD_PATIENCE).max_buf_size(HEAD_BYTES_MAX);
            let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
            if time::timeout(CONNECTION_LIFETIME, connection.as_mut()).await.is_err() {
                connection.as_mut().graceful_shutdown();
                let _ = time::timeout(LAST_RESPONSE_TIMEOUT, connection).await;
            }
            drop(permit);
        });
    }
}
