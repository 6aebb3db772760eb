//! Which volumes move, and where to. One cycle relieves one node, of at most half of its load.

use varve_crds::placement::MetricsBackend;

use super::Settings;

pub(super) struct Host {
    pub(super) name: String,
    pub(super) deviation_pct: f64,
    pub(super) volumes: u64,
}

pub(super) struct Candidate {
    pub(super) name: String,
    pub(super) node: String,
    /// The nodes that export it, to which its hosts are connected already.
    pub(super) paths: Vec<String>,
    /// The nodes on workers that its pool does not allow.
    pub(super) barred: Vec<String>,
    pub(super) score: f64,
}

pub(super) fn choose<'a>(
    settings: &Settings,
    hosts: &'a [Host],
    volumes: &'a [Candidate],
) -> Vec<(&'a Candidate, &'a str)> {
    let on = |host: &'a Host| volumes.iter().filter(move |it| it.node == host.name && it.score > 0.0);
    let load = |host: &'a Host| on(host).map(|it| it.score).sum::<f64>();
    let mut hot: Vec<_> = hosts.iter().filter(|host| host.deviation_pct > settings.threshold_pct).collect();
    hot.sort_by(|a, b| b.deviation_pct.total_cmp(&a.deviation_pct));
    let Some(source) = hot.into_iter().take(settings.sources).max_by(|a, b| load(a).total_cmp(&load(b))) else {
        return Vec::new();
    };
    let is_cooler = |host: &&Host| {
        host.name != source.name && source.deviation_pct - host.deviation_pct >= settings.least_difference_pct
    };
    // Each with how many it has been given.
    let mut targets: Vec<_> = hosts.iter().filter(is_cooler).map(|host| (host, 0)).collect();
    targets.sort_by(|a, b| a.0.deviation_pct.total_cmp(&b.0.deviation_pct));
    let mut busiest: Vec<_> = on(source).collect();
    busiest.sort_by(|a, b| b.score.total_cmp(&a.score));

    let (mut room, mut chosen) = (load(source) / 2.0, Vec::new());
    for volume in &busiest {
        // A node may be slow for another reason than its load, so even its only volume goes.
        if chosen.len() == settings.most_moves || volume.score > room && busiest.len() > 1 {
            continue;
        }
        // By counts alone, a move must not just swap the roles of the two.
        let left = source.volumes.saturating_sub(chosen.len() as u64);
        let count =
            |host: &Host, given: u64| (settings.backend == MetricsBackend::Uniform).then_some(host.volumes + given);
        let gaining = targets
            .iter_mut()
            .filter(|(host, _)| !volume.barred.contains(&host.name))
            .filter(|(host, given)| count(host, *given).is_none_or(|count| count + 2 <= left));
        let target =
            gaining.min_by_key(|(host, given)| (count(host, *given), !volume.paths.contains(&host.name), *given));
        let Some((host, given)) = target else { continue };
        (*given, room) = (*given + 1, room - volume.score);
        chosen.push((*volume, host.name.as_str()));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes are a, b and so on, each with its deviation and its volumes' scores. No pool allows e.
    fn moves(nodes: &[(f64, &[u8])], change: impl FnOnce(&mut Settings)) -> String {
        let (mut settings, mut hosts, mut volumes) =
            (Settings::of(&Default::default()).unwrap(), Vec::new(), Vec::new());
        change(&mut settings);
        for (name, (deviation_pct, scores)) in ('a'..).zip(nodes) {
            hosts.push(Host { name: name.into(), deviation_pct: *deviation_pct, volumes: scores.len() as u64 });
            let volume = |it: &u8| Candidate {
                name: format!("{name}{it}"),
                node: name.into(),
                paths: Vec::new(),
                barred: vec!["e".into()],
                score: (*it).into(),
            };
            volumes.extend(scores.iter().map(volume));
        }
        choose(&settings, &hosts, &volumes)
            .iter()
            .map(|(it, to)| format!("{}>{to}", it.name))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn the_busiest_of_the_slow_nodes_gives_up_to_half_its_load_to_cooler_ones() {
        let nodes: [(f64, &[u8]); 4] = [(200.0, &[1]), (100.0, &[9, 5, 3, 1, 0]), (90.0, &[1]), (0.0, &[])];
        assert_eq!(moves(&nodes, |_| {}), "b9>d");
        assert_eq!(moves(&nodes, |it| it.sources = 1), "a1>d");
        assert_eq!(moves(&nodes, |it| it.threshold_pct = 200.0), "");
        assert_eq!(moves(&nodes, |it| it.least_difference_pct = 101.0), "");
        let nodes: [(f64, &[u8]); 3] = [(100.0, &[20, 4, 3, 2, 0]), (10.0, &[]), (0.0, &[])];
        assert_eq!(moves(&nodes, |_| {}), "a4>c a3>b a2>c");
        assert_eq!(moves(&nodes, |it| it.most_moves = 1), "a4>c");
        assert_eq!(moves(&[(100.0, &[1]), (99.0, &[]), (99.0, &[]), (50.0, &[]), (0.0, &[])], |_| {}), "a1>d");
    }

    #[test]
    fn by_counts_alone_volumes_do_not_go_back_and_forth() {
        let uniform = |it: &mut Settings| it.backend = MetricsBackend::Uniform;
        assert_eq!(moves(&[(100.0, &[1; 4]), (-100.0, &[])], uniform), "a1>b a1>b");
        assert_eq!(moves(&[(100.0, &[1]), (-100.0, &[])], uniform), "");
    }
}
