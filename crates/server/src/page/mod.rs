//! The chat page's files, which are built into the binary. `page.js` says what each script is for.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_DNS_PREFETCH_CONTROL};
use axum::routing::get;

/// The page may load and reach nothing but this server, no string may become markup, and no other page may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

struct File {
    path: &'static str,
    media_type: &'static str,
    text: &'static str,
}

macro_rules! file_of {
    ($media_type:literal, $name:literal) => {
        File { path: concat!("/page/", $name), media_type: $media_type, text: include_str!($name) }
    };
}

const FILES: &[File] = &[
    File { path: "/", media_type: "text/html", text: include_str!("page.html") },
    file_of!("text/css", "controls.css"),
    file_of!("text/css", "layout.css"),
    file_of!("text/css", "panel.css"),
    file_of!("text/css", "transcript.css"),
    file_of!("text/javascript", "answer.js"),
    file_of!("text/javascript", "chat.js"),
    file_of!("text/javascript", "chat_list.js"),
    file_of!("text/javascript", "composer.js"),
    file_of!("text/javascript", "conversation.js"),
    file_of!("text/javascript", "database.js"),
    file_of!("text/javascript", "dom.js"),
    file_of!("text/javascript", "drafts.js"),
    file_of!("text/javascript", "layout.js"),
    file_of!("text/javascript", "library.js"),
    file_of!("text/javascript", "login.js"),
    file_of!("text/javascript", "markdown.js"),
    file_of!("text/javascript", "message.js"),
    file_of!("text/javascript", "monitor.js"),
    file_of!("text/javascript", "notices.js"),
    file_of!("text/javascript", "page.js"),
    file_of!("text/javascript", "panel.js"),
    file_of!("text/javascript", "server.js"),
    file_of!("text/javascript", "settings.js"),
    file_of!("text/javascript", "storage.js"),
    file_of!("text/javascript", "transcript.js"),
];

pub(crate) fn has_file(path: &str) -> bool {
    FILES.iter().any(|file| file.path == path)
}

pub(crate) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, file| {
        let media_type = [(CONTENT_TYPE, format!("{}; charset=utf-8", file.media_type))];
        // A browser would otherwise look up the host of each link that a model writes, before any click.
        let limits = [(CONTENT_SECURITY_POLICY, POLICY), (X_DNS_PREFETCH_CONTROL, "off")];
        let response = (media_type, limits, file.text);
        router.route(file.path, get(move || std::future::ready(response.clone())))
    })
}
