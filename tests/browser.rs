//! Headless Chromium, driven over WebDriver.

use std::{fs, path::Path, process::Command};

use reqwest::{Method, blocking::Client};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Process, program, skip, wait_until};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --window-size=1300,1000";

pub struct Browser {
    session: String,
    _driver: Process,
    /// Chromium's sockets need a short path.
    folder: tempfile::TempDir,
}

pub fn client() -> Client {
    Client::builder().no_proxy().timeout(None).build().unwrap()
}

fn call(method: Method, url: &str, body: Value) -> Result<Value, String> {
    let response =
        client().request(method, url).body(body.to_string()).send().map_err(|error| error.to_string())?;
    let (is_ok, text) = (response.status().is_success(), response.text().unwrap());
    if is_ok { Ok(serde_json::from_str::<Value>(&text).unwrap()["value"].take()) } else { Err(text) }
}

/// It picks a port that is free for IPv6, and exits if that one is taken for IPv4.
fn start_driver(cluster: &Cluster, program: &Path, folder: &Path) -> (Process, String) {
    let start = || cluster.start(Command::new(program).arg("--port=0").env("TMPDIR", folder));
    let mut driver = start();
    let mut port = None;
    wait_until("chromedriver listens", || {
        let output = driver.output();
        if output.contains("port not available") {
            driver = start();
        }
        port = output
            .split_once("successfully on port ")
            .and_then(|(_, rest)| Some(rest.split_once('.')?.0.to_owned()));
        port.is_some()
    });
    (driver, port.unwrap())
}

impl Browser {
    /// `None` means that the test is skipped.
    pub fn new(cluster: &Cluster) -> Option<Self> {
        let (Some(chromium), Some(driver)) = (program("chromium"), program("chromedriver")) else {
            skip("chromium and chromium-driver");
            return None;
        };
        let folder = tempfile::tempdir().unwrap();
        let (driver, port) = start_driver(cluster, &driver, folder.path());
        let mut flags = Vec::from_iter(FLAGS.split_whitespace());
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "binary": chromium, "args": flags, "prefs": { "download.default_directory": folder.path() } });
        let wishes = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "ALL" } });
        let url = format!("http://127.0.0.1:{port}/session");
        let made = call(Method::POST, &url, json!({ "capabilities": { "alwaysMatch": wishes } })).unwrap();
        Some(Self {
            session: format!("{url}/{}", made["sessionId"].as_str().unwrap()),
            _driver: driver,
            folder,
        })
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        call(Method::POST, &format!("{}/{path}", self.session), body)
    }

    pub fn open(&self, url: &str) {
        self.post("url", json!({ "url": url })).unwrap();
    }

    pub fn eval(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .unwrap_or_default()
    }

    pub fn text(&self, css: &str) -> String {
        self.eval(&format!("document.querySelector({css:?})?.textContent"))
            .as_str()
            .unwrap_or_default()
            .into()
    }

    #[track_caller]
    pub fn await_text(&self, css: &str, text: &str) {
        wait_until(&format!("{css} shows {text}"), || self.text(css).contains(text));
    }

    /// The text of each element that the selector finds.
    pub fn texts(&self, css: &str) -> Vec<String> {
        let texts =
            self.eval(&format!("[...document.querySelectorAll({css:?})].map(found => found.textContent)"));
        serde_json::from_value(texts).unwrap_or_default()
    }

    /// The cells under a heading of the table with this id.
    pub fn cells(&self, table: &str, heading: &str) -> Vec<String> {
        self.texts(&format!("#{table} td[data-heading='{heading}']"))
    }

    #[track_caller]
    pub fn await_cells(&self, table: &str, heading: &str, cells: &[&str]) {
        wait_until(&format!("{heading} in {table} is {cells:?}"), || self.cells(table, heading) == cells);
    }

    /// The figures that have this name.
    pub fn stats(&self, name: &str) -> Vec<String> {
        let all = self.texts(".stats dt, .stats dd");
        all.chunks(2).filter(|pair| pair[0] == name).map(|pair| pair[1].clone()).collect()
    }

    /// Whether all of the element lies within the window.
    pub fn shows(&self, css: &str) -> bool {
        let fits = "box.height > 0 && box.top >= 0 && box.bottom <= innerHeight && box.left >= 0 && box.right <= innerWidth";
        self.eval(&format!("(box => {fits})(document.querySelector({css:?}).getBoundingClientRect())"))
            == true
    }

    pub fn resize(&self, width: u32, height: u32) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.post("goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size }))
            .unwrap();
    }

    /// Waits for the file.
    pub fn download(&self, name: &str) -> Vec<u8> {
        let path = self.folder.path().join(name);
        wait_until(name, || path.exists());
        fs::read(path).unwrap()
    }

    /// A live page may replace an element between finding it and using it.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        let attempt = || {
            let found = self.post("element", json!({ "using": "xpath", "value": xpath }))?;
            let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.post(&format!("element/{id}/{action}"), body.clone())
        };
        wait_until(xpath, || attempt().is_ok());
    }

    /// The first link or button with this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.click_at(&format!("(//a | //button)[normalize-space() = '{text}']"));
    }

    #[track_caller]
    pub fn click_at(&self, xpath: &str) {
        self.act(xpath, "click", json!({}));
    }

    /// Types over what is there. A line break presses Enter.
    #[track_caller]
    pub fn fill(&self, name: &str, text: &str) {
        let select_all = "\u{e009}a\u{e000}";
        let text = format!("{select_all}{text}");
        self.act(&format!("//input[@name = '{name}']"), "value", json!({ "text": text }));
    }

    /// Since the last call.
    pub fn errors(&self) -> Vec<String> {
        let entries = self.post("se/log", json!({ "type": "browser" })).unwrap();
        let serious = entries
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" || entry["level"] == "WARNING");
        serious.map(|entry| entry["message"].to_string()).collect()
    }

    /// The browser itself logs each request that fails.
    pub fn errors_but_failed_requests(&self) -> Vec<String> {
        self.errors().into_iter().filter(|error| !error.contains("Failed to load resource")).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = call(Method::DELETE, &self.session, json!({}));
    }
}
