//! The mirror's part in a peer's process: HTTP for stock clients. It has threads of its own, so that no client holds up
//! a transfer.

mod doubts;
mod download;
mod reader;
mod release;
mod responses;
mod tracker;

use std::{convert::Infallible, net::TcpListener, path::Path, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use socket2::SockRef;
use strew_peer::daemon::{Daemon, Objects};
use strew_protocol::{Invalid, threads};
use tokio::{
    net::TcpStream,
    runtime::{self, Runtime},
    sync::Semaphore,
    time,
};
use tracing::info;

use self::{doubts::Doubts, download::Downloads, tracker::Tracker};

/// More wait their turn. With few descriptors there are fewer: one for this many.
const CONNECTIONS_MAX: u64 = 512;
const DESCRIPTORS_EACH: u64 = 16;
const HEAD_BYTES_MAX: usize = 64 << 10;
/// For a request's head, and so also for a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
/// A client that takes no bytes for this long is cut off.
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const DOUBTS_FOLDER: &str = "unverified";

/// Dropping it ends the server.
pub struct Mirror(Option<Runtime>);

struct Server {
    tracker: Tracker,
    objects: Objects,
    downloads: Arc<Downloads>,
    doubts: Arc<Doubts>,
}

impl Mirror {
    /// This call blocks while the data folder is read.
    pub fn start(listener: TcpListener, data_dir: &Path, daemon: &mut Daemon) -> Result<Self, Invalid> {
        let failed = |error| Invalid(format!("cannot serve the mirror: {error}"));
        listener.set_nonblocking(true).map_err(failed)?;
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(threads::count().div_ceil(2))
            .thread_name("mirror")
            .enable_all()
            .build();
        let mirror = Self(Some(runtime.map_err(failed)?));
        let runtime = mirror.0.as_ref().expect("it is taken only on drop").handle().clone();
        let _inside = runtime.enter();
        let tracker = Tracker::start(daemon.plug_mirror());
        let server = Server {
            downloads: Arc::new(Downloads::new(tracker.clone())?),
            tracker,
            objects: daemon.objects(),
            doubts: Arc::new(Doubts::load(data_dir.join(DOUBTS_FOLDER))),
        };
        info!("mirror listening on {}", listener.local_addr().map_err(failed)?);
        runtime.spawn(Arc::new(server).accept(listener.try_into().map_err(failed)?));
        Ok(mirror)
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: tokio::net::TcpListener) {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room =
            Arc::new(Semaphore::new((descriptors / DESCRIPTORS_EACH).clamp(1, CONNECTIONS_MAX) as usize));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let server = self.clone();
            tokio::spawn(async move {
                server.serve(stream).await;
                drop(permit);
            });
        }
    }

    async fn serve(&self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(WRITE_TIMEOUT));
        let service = service_fn(|request| async { Ok::<_, Infallible>(self.respond(request).await) });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
        let _ = http.serve_connection(TokioIo::new(stream), service).await;
    }
}
