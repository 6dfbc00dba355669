//! strew with one more tab: `cargo run --example hello_tab -- demo --stay`.

use std::{process::ExitCode, time::Instant};

use maud::{Markup, html};
use serde_json::{Value, json};
use strew::ui::{Request, Tab};

fn render(data: &Value, _: &Request) -> Markup {
    html! {
        link rel="stylesheet" href="static/hello/hello.css";
        h1.hello { "Hello, " (data["name"].as_str().unwrap_or_default()) }
        p { "This tab has been here for " (data["seconds"]) " s." }
        button data-post="hello/detach" { "Detach this tab" }
    }
}

fn main() -> ExitCode {
    strew::main_with_ui(|ui| {
        let (attached, own) = (Instant::now(), ui.clone());
        let load = move |request: Request| async move {
            Ok(
                json!({ "name": request.get("name").unwrap_or("world"), "seconds": attached.elapsed().as_secs() }),
            )
        };
        let detach = move |_| {
            own.detach("hello");
            async { Ok(()) }
        };
        let tab = Tab::new("hello", "Hello").page("", load, render).action("detach", detach);
        ui.attach(tab.file("hello.css", include_str!("hello.css"))).expect("the name is free");
    })
}
