//! The answer to one request.

use std::{fs, io::Read};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Method, Request, Response, StatusCode, header, http};
use ring::digest::{SHA256, digest};

use crate::{Config, Sheet, source};

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const MIN_TOKEN_BYTES: usize = 16;
const MAX_TOKEN_BYTES: u64 = 4096;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; \
                      form-action 'none'; frame-ancestors 'none'";
const NOT_SERVING: &str = "it is starting or stopped, or is a replica that does not lead";

type Refusal = (StatusCode, String);

pub(crate) fn answer<B>(request: &Request<B>, config: &Config) -> http::Result<Response<Full<Bytes>>> {
    let (status, content_type, body) = match route(request, config) {
        Ok((content_type, body)) => (StatusCode::OK, content_type, body),
        Err((status, why)) => (status, TEXT, why + "\n"),
    };
    let mut response = Response::builder().status(status).header(header::CONTENT_TYPE, content_type);
    if status == StatusCode::UNAUTHORIZED {
        response = response.header(header::WWW_AUTHENTICATE, "Bearer");
    }
    response
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CACHE_CONTROL, "no-store")
        .body(body.into())
}

fn route<B>(request: &Request<B>, config: &Config) -> Result<(&'static str, String), Refusal> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "this port only shows things".into()));
    }
    let (path, source) = (request.uri().path(), source());
    if let Some(asset) = config.assets.iter().find(|asset| asset.path == path) {
        return Ok((asset.content_type, asset.text.into()));
    }
    let obstacle = source.as_ref().map_or(Some(NOT_SERVING.into()), |source| source.obstacle());
    match (path, obstacle.clone()) {
        ("/readyz", Some(why)) => return Err((StatusCode::SERVICE_UNAVAILABLE, why)),
        ("/healthz" | "/readyz", _) => return Ok((TEXT, "ok\n".into())),
        _ => check_token(request, config)?,
    }
    if path == "/metrics" {
        let mut sheet = Sheet::of_process(config.daemon, obstacle.is_none());
        source.inspect(|source| source.metrics(&mut sheet));
        return sheet
            .text()
            .map(|text| (METRICS, text))
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
    }
    let source = source.ok_or((StatusCode::SERVICE_UNAVAILABLE, NOT_SERVING.into()))?;
    source
        .json(path)
        .map(|text| ("application/json", text))
        .ok_or((StatusCode::NOT_FOUND, "there is no such page".into()))
}

fn check_token<B>(request: &Request<B>, config: &Config) -> Result<(), Refusal> {
    let unavailable = |why: String| (StatusCode::SERVICE_UNAVAILABLE, why);
    let path = config.token_file.as_ref().ok_or(unavailable("the daemon has no --monitor-token-file".into()))?;
    let mut text = String::new();
    let read = fs::File::open(path).and_then(|file| file.take(MAX_TOKEN_BYTES).read_to_string(&mut text));
    read.map_err(|error| unavailable(format!("the daemon cannot read its token file: {error}")))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.len() < MIN_TOKEN_BYTES {
        return Err(unavailable(format!("the daemon's token is shorter than {MIN_TOKEN_BYTES} characters")));
    }
    let shown = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    // Comparing digests takes a time that says nothing of the token.
    let hash = |text: &str| digest(&SHA256, text.as_bytes());
    match shown.is_some_and(|(scheme, shown)| {
        scheme.eq_ignore_ascii_case("bearer") && hash(shown).as_ref() == hash(token).as_ref()
    }) {
        true => Ok(()),
        false => Err((StatusCode::UNAUTHORIZED, "send the token as Authorization: Bearer TOKEN".into())),
    }
}
