//! Runs the client's calls without the GIL, and stops them at Ctrl-C. The package beside it is the interface.

use std::{
    os::fd::RawFd,
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::{PyTimeoutError, PyValueError},
    prelude::*,
};
use strew_client::{
    Config, Error, ErrorKind, Progress,
    internal::{self, Handle},
};
use tokio::{runtime::Runtime, sync::watch};

/// How often Python gets to run its signal handlers, and a progress callback.
const PULSE: Duration = Duration::from_millis(50);

mod errors {
    pyo3::import_exception!(strew._types, StrewError);
    pyo3::import_exception!(strew._types, UsageError);
    pyo3::import_exception!(strew._types, DestroyedError);
}

fn raise(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Usage => errors::UsageError::new_err(error.to_string()),
        ErrorKind::Destroyed => errors::DestroyedError::new_err(error.to_string()),
        _ => errors::StrewError::new_err(error.to_string()),
    }
}

/// A panic would otherwise become a `PanicException`, which `except Exception` does not catch.
fn guarded<T>(call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    internal::catch_panic_in(call).map_err(raise)?
}

/// A progress callback, and the news for it.
type Watcher<'a, 'py> = Option<(&'a Bound<'py, PyAny>, watch::Receiver<Option<Progress>>)>;

fn run<T: Send>(
    py: Python,
    runtime: &Runtime,
    work: impl Future<Output = Result<T, Error>> + Send,
    timeout: Option<f64>,
    mut watcher: Watcher,
) -> PyResult<T> {
    let (mut work, started, mut shown) = (Box::pin(work), Instant::now(), None);
    loop {
        // It is caught here too, since a caller may own the runtime, which unwinding would wait for.
        let pulse = || py.detach(|| runtime.block_on(async { tokio::time::timeout(PULSE, &mut work).await }));
        let result = internal::catch_panic_in(pulse).map_err(raise)?;
        if let Some((callback, news)) = &mut watcher
            && let Some(progress) = { *news.borrow() }
            && shown.replace(progress) != Some(progress)
        {
            callback.call1((progress.bytes, progress.total))?;
        }
        if let Ok(result) = result {
            return result.map_err(raise);
        }
        py.check_signals()?;
        if let Some(seconds) = timeout.filter(|&seconds| started.elapsed().as_secs_f64() > seconds) {
            return Err(PyTimeoutError::new_err(format!("timed out after {seconds} s")));
        }
    }
}

/// It belongs to the process that made it. A forked child must neither use nor drop it.
#[pyclass(frozen)]
struct Client {
    client: strew_client::Client,
    runtime: &'static Runtime,
}

/// Keeps a version on the node.
#[pyclass(frozen)]
struct Pin(#[expect(dead_code)] strew_client::Fetched);

#[pyclass(frozen)]
struct Upload {
    #[pyo3(get)]
    descriptor: RawFd,
    upload: Mutex<Option<internal::Upload>>,
    runtime: &'static Runtime,
}

type Sent = (String, u64, u64, f64, Vec<(String, Option<String>)>);

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python, data_dir: Option<PathBuf>) -> PyResult<Self> {
        guarded(|| {
            let config = data_dir.into_iter().fold(Config::from_env().map_err(raise)?, Config::data_dir);
            let threads = strew_client::internal::threads::for_network().min(4);
            let runtime =
                tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
            match run(py, &runtime, strew_client::Client::connect(config), None, None) {
                // Other threads may be inside it until the very end.
                Ok(client) => Ok(Self { client, runtime: Box::leak(runtime.into()) }),
                Err(error) => {
                    runtime.shutdown_background();
                    Err(error)
                }
            }
        })
    }

    #[getter]
    fn own_folder(&self) -> Option<PathBuf> {
        internal::node(&self.client).own_folder()
    }

    fn close(&self, py: Python) -> PyResult<()> {
        guarded(|| {
            py.detach(|| self.runtime.block_on(internal::node(&self.client).close()));
            Ok(())
        })
    }

    fn begin(&self, py: Python, size: u64) -> PyResult<Upload> {
        guarded(|| {
            let upload = run(py, self.runtime, internal::Upload::begin(&self.client, size), None, None)?;
            Ok(Upload { descriptor: upload.descriptor(), upload: Some(upload).into(), runtime: self.runtime })
        })
    }

    /// The caller closes the descriptor.
    fn open(&self, py: Python, handle: &str) -> PyResult<(RawFd, PathBuf)> {
        guarded(|| {
            let (file, path) = run(
                py,
                self.runtime,
                handle.parse::<Handle>().map_err(raise)?.open(&self.client),
                None,
                None,
            )?;
            Ok((std::os::fd::IntoRawFd::into_raw_fd(file), path))
        })
    }

    fn release(&self, py: Python, handle: &str, destroys: bool) -> PyResult<()> {
        guarded(|| {
            run(
                py,
                self.runtime,
                handle.parse::<Handle>().map_err(raise)?.release(&self.client, destroys),
                None,
                None,
            )
        })
    }

    fn get(
        &self,
        py: Python,
        what: String,
        timeout: Option<f64>,
        callback: Option<&Bound<PyAny>>,
    ) -> PyResult<(PathBuf, Pin)> {
        guarded(|| {
            let (tell, news) = watch::channel(None);
            let get = self.client.get(what).progress(move |progress| _ = tell.send(Some(progress)));
            let fetched = run(py, self.runtime, get.into_future(), timeout, callback.zip(Some(news)))?;
            Ok((fetched.path().into(), Pin(fetched)))
        })
    }

    fn send(
        &self,
        py: Python,
        what: (PathBuf, String, String),
        options: (Vec<String>, Option<u32>, bool, bool, bool),
        timeout: Option<f64>,
        callback: Option<&Bound<PyAny>>,
    ) -> PyResult<Sent> {
        guarded(|| {
            let ((source, dest, to), (excludes, keep, force, once, together)) = (what, options);
            let (tell, news) = watch::channel(None);
            let send = self
                .client
                .send(source, dest, to)
                .force(force)
                .once(once)
                .together(together)
                .allow_partial(true);
            let send = excludes
                .into_iter()
                .fold(keep.into_iter().fold(send, |send, keep| send.keep(keep)), |send, glob| {
                    send.exclude(glob)
                });
            let send = send.progress(move |progress| _ = tell.send(Some(progress)));
            let sent = run(py, self.runtime, send.into_future(), timeout, callback.zip(Some(news)))?;
            let targets = sent.targets.into_iter().map(|target| (target.name, target.error)).collect();
            Ok((sent.id, sent.version, sent.bytes, sent.elapsed.as_secs_f64(), targets))
        })
    }
}

#[pymethods]
impl Upload {
    /// Returns the handle's text.
    fn finish(&self, py: Python) -> PyResult<String> {
        guarded(|| {
            let upload = self.take().ok_or_else(|| PyValueError::new_err("the upload is over"))?;
            Ok(run(py, self.runtime, upload.finish(), None, None)?.to_string())
        })
    }

    fn close(&self) -> PyResult<()> {
        guarded(|| {
            self.take();
            Ok(())
        })
    }
}

impl Upload {
    fn take(&self) -> Option<internal::Upload> {
        self.upload.lock().ok()?.take()
    }
}

#[pyfunction]
fn check_handle(text: &str) -> PyResult<String> {
    guarded(|| Ok(text.parse::<Handle>().map_err(raise)?.to_string()))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(check_handle, module)?)?;
    module.add_class::<Client>()
}
