//! What the leader shows on its HTTP port: metrics, and a web page.

mod metrics;
mod overview;

use std::sync::Arc;

use varve_monitor::{Asset, Sheet, Source};

use crate::{model::Cluster, plane::Plane, steering};

pub static PAGE: [Asset; 3] = [
    Asset { path: "/", content_type: "text/html; charset=utf-8", text: include_str!("page.html") },
    Asset { path: "/page.css", content_type: "text/css; charset=utf-8", text: include_str!("page.css") },
    Asset { path: "/page.js", content_type: "text/javascript; charset=utf-8", text: include_str!("page.js") },
];

struct Showing(Arc<Plane>);

/// Never returns. Dropping it ends the showing.
pub(crate) async fn run(plane: Arc<Plane>) {
    let _shown = varve_monitor::show(Showing(plane));
    std::future::pending::<()>().await;
}

impl Showing {
    fn each<T>(&self, mut read: impl FnMut(&Cluster) -> T) -> Vec<T> {
        let clusters: Vec<_> = self.0.current().state.clusters.keys().copied().collect();
        let of = |cluster| {
            steering::observe(&self.0, cluster);
            self.0.read(cluster, &mut read)
        };
        clusters.into_iter().map(of).collect()
    }
}

impl Source for Showing {
    fn metrics(&self, sheet: &mut Sheet) {
        self.each(|cluster| metrics::of(sheet, cluster));
    }

    fn json(&self, path: &str) -> Option<String> {
        (path == "/overview").then(|| serde_json::Value::from(self.each(overview::of)).to_string())
    }
}

/// As the commands write the value of an enum: `ok` for `HEALTH_OK`.
fn word(wire_name: &str) -> String {
    wire_name.rsplit('_').next().unwrap_or(wire_name).to_ascii_lowercase()
}
