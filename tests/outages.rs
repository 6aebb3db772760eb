//! Nodes die, freeze, lose their network and lose their data, while a host checks every block.

use std::{thread, time::Duration};

use crate::{
    harness::{MIB, wait_until},
    ledger::Ledger,
    site::{Plan, Side, Site},
};

#[test]
fn the_volume_fails_over_however_its_head_is_lost() {
    let Some(mut site) = Site::start("the failover test", Plan::default()) else { return };
    Ledger::fill(site.volume("data", "1G"), 16 * MIB).under_load(|load| {
        let head = site.head("data");
        site.kill(head);
        load.advances();
        site.revive(head);
        site.await_health("ok");

        let head = site.head("data");
        site.freeze(head);
        load.advances();
        site.thaw(head);
        site.await_health("ok");

        // Cut off from all, from the cluster alone, and from the hosts alone.
        for sides in [&Side::BOTH[..], &[Side::Storage], &[Side::Hosts]] {
            let head = site.head("data");
            site.network.cut(head, sides);
            site.await_head_other_than("data", &[head]);
            load.advances();
            site.network.plug_in(head);
            site.await_health("ok");
            load.advances();
        }
    });
}

#[test]
fn a_volume_moves_to_a_node_that_did_not_export_it_and_its_host_follows() {
    let Some(mut site) = Site::start("the migration test", Plan::default()) else { return };
    Ledger::fill(site.volume("data", "1G"), 16 * MIB).under_load(|load| {
        let (head, standbys) = (site.head("data"), site.standbys("data"));
        let stranger = site.other_than(&[&standbys[..], &[head]].concat());
        for node in [standbys[0], stranger] {
            site.json(&format!("volume migrate data --to node-{node}"));
            load.advances();
            assert_eq!(site.head("data"), node);
        }
        site.stop(stranger);
        load.advances();
    });
}

#[test]
fn four_plus_two_loses_two_nodes_of_eight_and_after_repair_two_more() {
    let plan = Plan { nodes: 8, stripe: "4+2", repair_grace: "5s", ..Plan::default() };
    let Some(mut site) = Site::start("the 4+2 test", plan) else { return };
    let mut ledger = Ledger::fill(site.volume("data", "1G"), 128 * MIB);
    assert_eq!(site.tolerance(), Some(2));
    let wipe = |site: &mut Site, nodes: [u8; 2]| {
        let devices = nodes.map(|node| site.device_id(node));
        nodes.into_iter().for_each(|node| site.kill(node));
        nodes.into_iter().for_each(|node| site.wipe(node));
        devices
    };

    let first = [site.head("data"), site.standbys("data")[0]];
    ledger.under_load(|load| {
        let devices = wipe(&mut site, first);
        load.advances();
        first.into_iter().for_each(|node| site.revive(node));
        site.await_vacated(&devices, 2);
    });
    assert!(site.copied_bytes("repair") > 0);

    let third = Some(site.head("data")).filter(|head| !first.contains(head)).unwrap_or_else(|| site.other_than(&first));
    let second = [third, site.other_than(&[first[0], first[1], third])];
    let mut devices = Default::default();
    ledger.under_load(|_| devices = wipe(&mut site, second));
    site.await_vacated(&devices, 2);
    ledger.check_every_block();
}

#[test]
fn one_of_three_racks_goes_and_after_its_return_another() {
    let Some(mut site) = Site::start("the rack test", Plan { nodes: 6, racks: Some(3), ..Plan::default() }) else {
        return;
    };
    let rack_of = |node: u8| [node, (node + 2) % 6 + 1];
    let mut ledger = Ledger::fill(site.volume("data", "1G"), 64 * MIB);
    let first = rack_of(site.head("data"));
    ledger.under_load(|_| {
        first.into_iter().for_each(|node| site.network.cut(node, &Side::BOTH));
        site.await_head_other_than("data", &first);
        site.await_health("degraded");
    });
    assert_eq!(site.tolerance(), Some(0));

    // The two racks that are left hold the newest writes as 1+1, which the cleaner then widens.
    wait_until("there is narrow data", || site.show("data")["narrow_bytes"].as_u64() > Some(0));
    first.into_iter().for_each(|node| site.network.plug_in(node));
    site.await_health("ok");
    wait_until("the narrow data is widened", || site.show("data")["narrow_bytes"] == 0);

    let second = rack_of(site.other_than(&first));
    ledger.under_load(|_| second.into_iter().for_each(|node| site.kill(node)));
}

#[test]
fn with_more_than_m_nodes_down_io_waits_and_then_resumes() {
    /// Longer than any bounded wait in a node, such as that for room.
    const OUTAGE: Duration = Duration::from_secs(12);
    let Some(mut site) = Site::start("the outage test", Plan { nodes: 3, ..Plan::default() }) else { return };
    Ledger::fill(site.volume("data", "1G"), 16 * MIB).under_load(|load| {
        for with_the_head in [false, true] {
            let standbys = site.standbys("data");
            let down = [standbys[0], if with_the_head { site.head("data") } else { standbys[1] }];
            down.into_iter().for_each(|node| site.kill(node));
            site.await_health("unavailable");
            let before = load.completed();
            thread::sleep(OUTAGE);
            // A worker may still finish a few reads, and stops at its first write.
            assert!(load.completed().into_iter().zip(before).all(|(now, then)| now < then + 40));
            down.into_iter().for_each(|node| site.revive(node));
            load.advances();
            site.await_health("ok");
        }
    });
}

#[test]
fn a_stall_of_thirty_seconds_copies_nothing() {
    let Some(mut site) = Site::start("the stall test", Plan::default()) else { return };
    let mut ledger = Ledger::fill(site.volume("data", "1G"), 32 * MIB);
    let (stalled, groups) = (site.standbys("data")[0], site.list("group"));
    ledger.under_load(|load| {
        site.freeze(stalled);
        site.await_health("degraded");
        load.advances();
        thread::sleep(Duration::from_secs(30));
        site.thaw(stalled);
        site.await_health("ok");
    });
    assert_eq!((site.list("task"), site.list("group")), (Vec::new(), groups));

    // It lacks nothing that it should have.
    site.kill(site.other_than(&[stalled]));
    ledger.check_every_block();
}
