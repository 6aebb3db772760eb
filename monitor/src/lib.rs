//! The HTTP port on which a daemon shows its health and metrics. It can change nothing.
//!
//! - It has a thread of its own, so it answers while the daemon starts, follows or is stopped.
//! - All that names a volume, a node or a figure takes the token. Without a token file, none of that is served.

mod answer;
pub mod crowd;
mod sheet;

use std::{
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use nix::sys::signal::SigSet;
pub use sheet::{Labels, Sheet};
use tokio::{net::TcpListener, time::sleep};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A file that has no data in it, and so takes no token.
pub struct Asset {
    pub path: &'static str,
    pub content_type: &'static str,
    pub text: &'static str,
}

pub struct Config {
    pub listen: SocketAddr,
    /// It is read at each request.
    pub token_file: Option<PathBuf>,
    pub daemon: &'static str,
    pub assets: &'static [Asset],
}

/// What a daemon has to show. While it has one, it counts as ready.
pub trait Source: Send + Sync + 'static {
    fn metrics(&self, _: &mut Sheet) {}

    fn json(&self, _path: &str) -> Option<String> {
        None
    }

    /// Why it is not ready after all.
    fn obstacle(&self) -> Option<String> {
        None
    }
}

/// For a daemon that has only the metrics of its process.
impl Source for () {}

static SOURCE: Mutex<Option<Weak<dyn Source>>> = Mutex::new(None);

/// The source is shown for as long as this lives, or until another is.
#[must_use]
pub struct Shown {
    _source: Arc<dyn Source>,
}

pub fn show(source: impl Source) -> Shown {
    let source: Arc<dyn Source> = Arc::new(source);
    *SOURCE.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::downgrade(&source));
    Shown { _source: source }
}

fn source() -> Option<Arc<dyn Source>> {
    SOURCE.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.upgrade()
}

pub fn start(config: Config) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    // Signals are for the daemon's threads, and a thread inherits its mask.
    let before = SigSet::all().thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
    let thread =
        thread::Builder::new().name("varve-monitor".into()).spawn(move || runtime.block_on(serve(config.into())));
    before.thread_set_mask()?;
    thread.map(drop)
}

/// A port that is taken is no reason to keep data from being served, so it is only tried again.
async fn listen(address: SocketAddr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("metrics cannot be served on {address} yet: {error}");
            }
            Err(_) => {}
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn serve(config: Arc<Config>) {
    let converse = |stream| {
        let config = config.clone();
        let service = service_fn(move |request| std::future::ready(answer::answer(&request, &config)));
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES).serve_connection(TokioIo::new(stream), service)
    };
    match crowd::serve_each(listen(config.listen).await, MAX_CONNECTIONS, converse).await {}
}
