//! The frame around every page.

use maud::{DOCTYPE, Markup, html};

use crate::{Request, Tab, routes::Site};

pub fn assets() -> Tab {
    Tab::new("strew", "")
        .file("ui.css", include_str!("../assets/ui.css"))
        .file("ui.js", include_str!("../assets/ui.js"))
        .file("icon.svg", include_str!("../assets/icon.svg"))
}

pub fn page(
    site: &Site,
    current: Option<&Tab>,
    request: &Request,
    is_signed_in: bool,
    content: Markup,
) -> Markup {
    let title = format!("{} · {}", current.map_or("strew", |tab| &tab.title), site.title);
    let body = html! {
        a.skip href={ (request.link(&[])) "#main" } { "Skip to the content" }
        header {
            a.brand href="." { img src="static/strew/icon.svg" alt=""; "strew" span { (site.title) } }
            nav aria-label="Tabs" {
                @for tab in site.ui.tabs().iter().filter(|tab| tab.is_in_menu()) {
                    @let is_current = current.is_some_and(|current| current.name == tab.name);
                    a href=(tab.name) aria-current=[is_current.then_some("page")] { (tab.title) }
                }
            }
            button #pause type="button" aria-pressed="false" { "Pause" }
            form #leave method="post" action="strew/logout" hidden[!is_signed_in] { button { "Sign out" } }
        }
        p #notice role="status" {}
        main #main tabindex="-1" { (content) }
        dialog #confirm aria-labelledby="question" {
            form method="dialog" {
                h2 #question {}
                (token_field())
                p { button.danger value="yes" { "Yes" } " " button value="no" formnovalidate { "Cancel" } }
            }
        }
    };
    document(site, &title, body)
}

/// It tells a stranger nothing, not even the daemon's name.
pub fn login(site: &Site, next: &str, remark: &str) -> Markup {
    let body = html! {
        main.login {
            form.card method="post" action="login" {
                h1 { "strew" }
                p { (remark) }
                input type="hidden" name="next" value=(next);
                (token_field())
                p { button { "Sign in" } }
            }
        }
    };
    document(site, "strew", body)
}

fn token_field() -> Markup {
    html! {
        label.field { "Token" input type="password" name="token" required autocomplete="off"; }
        p.muted { "It is in " code { "webui.token" } " in the daemon's data folder, or in its " code { "--webui-token-file" } ". " code { "strew demo" } " prints the path." }
    }
}

fn document(site: &Site, title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                base href=(site.base);
                title { (title) }
                link rel="icon" href="static/strew/icon.svg";
                link rel="stylesheet" href="static/strew/ui.css";
                script src="static/strew/ui.js" defer {}
            }
            body { (body) }
        }
    }
}
