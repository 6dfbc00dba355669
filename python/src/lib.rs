//! Runs the client's calls without the GIL, and stops them at Ctrl-C. The package beside it is the interface.

mod options;

use std::{
    os::fd::RawFd,
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant, UNIX_EPOCH},
};

use pyo3::{
    exceptions::{PyTimeoutError, PyValueError},
    prelude::*,
};
use strew_client::{
    Config, Delivery, Error, ErrorKind, Progress,
    internal::{self, Handle},
};
use tokio::{runtime::Runtime, sync::watch};

use self::options::{ChangeOptions, SendOptions};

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

#[pyclass(frozen)]
struct Watch {
    watch: tokio::sync::Mutex<strew_client::Watch>,
    runtime: &'static Runtime,
}

/// Each node's name and error.
type Targets = Vec<(String, Option<String>)>;
type Sent = (String, u64, u64, f64, Targets, Option<String>);
type Names = Vec<String>;
type Version = (String, u64, String, u64, f64, Option<String>, Option<String>, Names, Names, Names);

fn targets_of(deliveries: Vec<Delivery>) -> Targets {
    deliveries.into_iter().map(|delivery| (delivery.name, delivery.error)).collect()
}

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
        version: Option<u64>,
        timeout: Option<f64>,
        callback: Option<&Bound<PyAny>>,
    ) -> PyResult<(PathBuf, Pin)> {
        guarded(|| {
            let (tell, news) = watch::channel(None);
            let get = version.into_iter().fold(self.client.get(what), strew_client::Get::version);
            let get = get.progress(move |progress| _ = tell.send(Some(progress)));
            let fetched = run(py, self.runtime, get.into_future(), timeout, callback.zip(Some(news)))?;
            Ok((fetched.path().into(), Pin(fetched)))
        })
    }

    fn send(
        &self,
        py: Python,
        source: PathBuf,
        change: ChangeOptions,
        options: SendOptions,
        timeout: Option<f64>,
        callback: Option<&Bound<PyAny>>,
    ) -> PyResult<Sent> {
        guarded(|| {
            let (tell, news) = watch::channel(None);
            let send = options.apply(change.send(&self.client, source))?;
            let send = send.progress(move |progress| _ = tell.send(Some(progress)));
            let sent = run(py, self.runtime, send.into_future(), timeout, callback.zip(Some(news)))?;
            let seconds = sent.elapsed.as_secs_f64();
            Ok((sent.id, sent.version, sent.bytes, seconds, targets_of(sent.targets), sent.commit))
        })
    }

    /// Without a number, each node goes back to its previous version.
    fn switch(
        &self,
        py: Python,
        number: Option<u64>,
        change: ChangeOptions,
        timeout: Option<f64>,
    ) -> PyResult<Targets> {
        guarded(|| {
            let switch = change.switch(&self.client, number);
            run(py, self.runtime, switch.into_future(), timeout, None).map(targets_of)
        })
    }

    fn rm(&self, py: Python, change: ChangeOptions, timeout: Option<f64>) -> PyResult<Targets> {
        guarded(|| {
            run(py, self.runtime, change.rm(&self.client).into_future(), timeout, None).map(targets_of)
        })
    }

    fn ls(&self, py: Python, under: Option<&str>, timeout: Option<f64>) -> PyResult<Vec<Version>> {
        let fields = |version: strew_client::Version| {
            let strew_client::Version {
                dest,
                number,
                id,
                bytes,
                holder,
                message,
                current,
                kept,
                missing,
                ..
            } = version;
            let sent = version.sent.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            (dest, number, id, bytes, sent, holder, message, current, kept, missing)
        };
        guarded(|| {
            Ok(run(py, self.runtime, self.client.ls(under), timeout, None)?.into_iter().map(fields).collect())
        })
    }

    fn watch(&self, dest: String) -> Watch {
        Watch { watch: self.client.watch(dest).into(), runtime: self.runtime }
    }
}

#[pymethods]
impl Watch {
    fn next(&self, py: Python, timeout: Option<f64>) -> PyResult<(PathBuf, Pin)> {
        guarded(|| {
            let fetched =
                run(py, self.runtime, async { self.watch.lock().await.next().await }, timeout, None)?;
            Ok((fetched.path().into(), Pin(fetched)))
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

/// The name of a file at this path or URL.
#[pyfunction]
fn last_name(source: PathBuf) -> PyResult<Option<String>> {
    guarded(|| Ok(internal::last_name(&source)))
}

#[pyfunction]
fn check_handle(text: &str) -> PyResult<String> {
    guarded(|| Ok(text.parse::<Handle>().map_err(raise)?.to_string()))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(check_handle, module)?)?;
    module.add_function(wrap_pyfunction!(last_name, module)?)?;
    module.add_class::<Client>()
}
