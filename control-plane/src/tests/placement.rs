use std::collections::{BTreeMap, BTreeSet};

use varve_types::{DeviceId, PoolId, VolumeId};

use super::model::{GIB, Model, layout};
use crate::{
    decide::{clusters, volumes},
    model::{Cluster, Pool},
};

fn sets(cluster: &Cluster) -> BTreeSet<BTreeSet<DeviceId>> {
    cluster.groups.values().map(|group| group.slots.iter().copied().collect()).collect()
}

/// For each device, the data and the parity slots that it has.
fn slots(cluster: &Cluster) -> BTreeMap<DeviceId, (usize, usize)> {
    let mut counts: BTreeMap<_, _> = cluster.devices.keys().map(|device| (*device, (0, 0))).collect();
    for group in cluster.groups.values() {
        let (data, parity) = group.slots.split_at(group.layout.scheme.data().into());
        data.iter().for_each(|device| counts.get_mut(device).unwrap().0 += 1);
        parity.iter().for_each(|device| counts.get_mut(device).unwrap().1 += 1);
    }
    counts
}

#[test]
fn four_nodes_get_every_combination_with_even_slots() {
    let (model, _) = Model::with_nodes("2+1", 4);
    assert_eq!(sets(model.cluster()).len(), 4);
    assert_eq!(slots(model.cluster()).into_values().collect::<Vec<_>>(), [(6, 3); 4]);
}

#[test]
fn nodes_that_join_one_by_one_end_up_with_similar_shares() {
    for (scheme, nodes) in [("1+1", 6), ("2+1", 8), ("2+2", 8), ("4+2", 8), ("8+3", 14)] {
        let (model, _) = Model::with_nodes(scheme, nodes);
        let totals: Vec<_> = slots(model.cluster()).into_values().map(|(data, parity)| data + parity).collect();
        let (least, most) = (totals.iter().min().unwrap(), totals.iter().max().unwrap());
        assert!(least * 3 >= most * 2, "{scheme}: {totals:?}");
    }
}

#[test]
fn large_devices_are_in_more_groups_and_partners_vary() {
    let mut model = Model::new("16+4", 1);
    for node in 0..12 {
        model.add_node(None, &[if node % 2 == 0 { GIB } else { 3 * GIB }]);
    }
    model.create("v", Some("2+1")).unwrap();
    let (cluster, sets) = (model.cluster(), sets(model.cluster()));
    let memberships = |size| sets.iter().flatten().filter(|device| cluster.devices[device].size_bytes == size).count();
    assert!(memberships(3 * GIB) >= 2 * memberships(GIB), "{} against {}", memberships(3 * GIB), memberships(GIB));
    for device in cluster.devices.keys() {
        let partners: BTreeSet<_> = sets.iter().filter(|set| set.contains(device)).flatten().collect();
        assert!(partners.len() > 3, "a device always has the same partners");
    }
}

#[test]
fn any_cluster_gets_sound_groups_as_it_grows() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let name = rng.choice(["1+1", "2+1", "2+2", "4+1", "4+2", "1+4", "8+3"]).unwrap();
        let scheme = layout(name).scheme;
        let (mut model, racks) = (Model::new(name, seed), rng.usize(2..14));
        for _ in 0..rng.usize(1..18) {
            let before = model.cluster().groups.clone();
            let label = (rng.u8(..4) > 0).then(|| format!("rack-{}", rng.usize(..racks)));
            let sizes: Vec<_> = (0..rng.usize(1..4)).map(|_| GIB * rng.u64(1..9)).collect();
            model.add_node(label.as_deref(), &sizes);

            let (cluster, sets) = (model.cluster(), sets(model.cluster()));
            assert!(before.iter().all(|(id, group)| cluster.groups[id] == *group), "seed {seed}: a group changed");
            assert!(sets.len() <= 96 + 6 * cluster.devices.len(), "seed {seed}: {} sets", sets.len());
            let domains = |set: &BTreeSet<DeviceId>| set.iter().map(|d| cluster.domain_of(*d)).collect::<BTreeSet<_>>();
            assert!(sets.iter().all(|set| domains(set).len() == usize::from(scheme.width())), "seed {seed}");
            let spare_domains = cluster.domain_count().checked_sub(scheme.width().into());
            for (device, (data, parity)) in slots(cluster) {
                assert_eq!(data > 0, spare_domains.is_some(), "seed {seed}: a device is unused");
                assert_eq!(data * usize::from(scheme.parity()), parity * usize::from(scheme.data()), "seed {seed}");
                let survivor = sets.iter().any(|set| !domains(set).contains(&cluster.domain_of(device)));
                assert_eq!(survivor, spare_domains > Some(0), "seed {seed}: no group survives a domain");
            }
        }
    }
}

#[test]
fn groups_without_parity_stay_on_one_node() {
    let mut model = Model::new("4+0", 1);
    let nodes = [1, 2, 6].map(|devices| (model.add_node(Some("rack"), &vec![GIB; devices]), devices.min(4)));
    let cluster = model.cluster();
    for (node, width) in nodes {
        let groups: Vec<_> = cluster.groups_for(layout("4+0"), node).collect();
        assert!(groups.iter().all(|group| group.layout == layout(&format!("{width}+0"))));
        let used: BTreeSet<_> = groups.iter().flat_map(|group| &group.slots).collect();
        assert!(used.into_iter().eq(cluster.presence[&node].devices.keys()));
    }
}

#[test]
fn a_device_that_moves_in_with_a_partner_retires_their_groups() {
    let (mut model, nodes) = Model::with_nodes("2+1", 4);
    let (moved, resident) = (model.devices_of(nodes[0]).remove(0), model.devices_of(nodes[1]).remove(0));
    model.report(nodes[1], vec![resident.clone(), moved.clone()]);
    assert_eq!(model.cluster().devices[&moved.id].node, nodes[0], "a copy took the place of a device in use");

    model.disconnect(nodes[0]);
    let cluster = model.cluster();
    assert_eq!(cluster.devices[&moved.id].node, nodes[1]);
    for group in cluster.groups.values() {
        assert_eq!(cluster.is_retired(group), group.slots.contains(&moved.id) && group.slots.contains(&resident.id));
    }
    assert_eq!(cluster.groups.len(), 12);
}

fn subsets(of: usize, most: usize) -> impl Iterator<Item = u32> {
    (0..1u32 << of).filter(move |down| down.count_ones() as usize <= most)
}

#[test]
fn whichever_domains_go_down_within_the_promise_a_group_is_whole() {
    for seed in 0..80 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let name = rng.choice(["1+1", "2+1", "2+2", "4+1", "4+2", "1+4", "3+4", "8+3"]).unwrap();
        let (layout, mut model) = (layout(name), Model::new(name, seed));
        let (width, parity) = (usize::from(layout.scheme.width()), usize::from(layout.scheme.parity()));
        let min_copies = if rng.bool() { parity + 1 } else { rng.usize(1..=parity) };
        let mut join = |model: &mut Model, rack: usize| {
            model.add_node(Some(&format!("{rack}")), &vec![GIB * rng.u64(1..4); rng.usize(1..3)]);
        };
        (0..width).for_each(|rack| join(&mut model, rack));
        let id = PoolId::from_bytes([2; 16]);
        let pool = Pool {
            id,
            name: "p".into(),
            layout,
            min_copies: min_copies.try_into().ok(),
            limits: Default::default(),
            defaults: Default::default(),
        };
        model.decide(|cluster| clusters::create_pool(cluster, pool.clone())).unwrap();
        let id = VolumeId::from_bytes([3; 16]);
        let new = volumes::NewVolume::new(id, "v", GIB, "p");
        model.decide(|cluster| volumes::create(cluster, &new)).unwrap();

        for domains in width..width + 4 {
            model.reconcile();
            let cluster = model.cluster();
            let rack = |device: &DeviceId| cluster.node_of(*device).failure_domain.as_ref()?.parse::<u32>().ok();
            let groups: Vec<_> = (cluster.groups.values())
                .map(|group| (group.layout.scheme, group.slots.iter().fold(0u32, |set, d| set | 1 << rack(d).unwrap())))
                .collect();
            assert!(
                groups.iter().all(|(scheme, racks)| racks.count_ones() == u32::from(scheme.width())),
                "seed {seed}"
            );
            assert!(groups.iter().all(|(scheme, _)| usize::from(scheme.parity()) + 1 >= min_copies), "seed {seed}");
            for down in subsets(domains, parity.min(domains - min_copies)) {
                let up = domains - down.count_ones() as usize;
                let whole = groups.iter().filter(|(_, racks)| racks & down == 0);
                let (found, wide) = whole.map(|(scheme, _)| (scheme.parity(), scheme.width())).max().expect("a group");
                assert_eq!(usize::from(found), parity.min(up - 1), "seed {seed}: {name} on {domains} without {down:b}");
                assert!(down.count_ones() > 1 || usize::from(wide) == width.min(up), "seed {seed}");
            }
            join(&mut model, domains);
        }
    }
}

#[test]
fn few_groups_are_made_to_fall_back_on() {
    for (scheme, nodes, most) in [("2+1", 3, 3), ("2+1", 4, 0), ("4+2", 6, 21), ("4+2", 8, 24), ("8+3", 14, 40)] {
        let (mut model, _) = Model::with_nodes(scheme, nodes);
        model.create("v", None).unwrap();
        let narrow = model.cluster().groups.values().filter(|group| group.layout != layout(scheme)).count();
        assert!(narrow <= most, "{scheme} on {nodes}: {narrow}");
    }
}
