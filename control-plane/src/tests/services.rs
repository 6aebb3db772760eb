use std::time::Duration;

use varve_types::*;

use super::{
    model::{GIB, HOST, Model},
    world::{World, secs},
};
use crate::{
    decide::{
        Refusal,
        clones::CloneOf,
        desired, keyring, options,
        publications::{Publication, publish},
        volumes::{self, NewVolume},
    },
    model::{Options, PoolLimits, Volume, Wishes, WrappedKey},
};

impl Model {
    fn make(&mut self, name: &str, change: impl FnOnce(&mut NewVolume)) -> Result<Volume, Refusal> {
        let mut new = NewVolume::new(VolumeId::from_bytes(self.id()), name, GIB, "");
        change(&mut new);
        self.decide(|cluster| volumes::create(cluster, &new)).map(|_| self.volume(name))
    }
}

#[test]
fn a_pool_that_encrypts_lets_no_plain_volume_in_and_a_clone_has_its_sources_key() {
    let (mut model, _) = Model::with_nodes("2+1", 3);
    model.create("plain", None).unwrap();
    model.set_pool(&PoolLimits::default(), Options { is_encrypted: true, ..Options::default() });
    let [old, wrapper] = [1, 2].map(|byte| WrapperId::from_bytes([byte; 16]));
    let key = |wrapper| Some(WrappedKey::new(&DataKey([7; 64]), (wrapper, &WrappingKey([1; 32])), [0; 12]));
    model.decide(|cluster| Ok(keyring::install(cluster, None, wrapper))).unwrap();
    assert_eq!(model.make("v", |new| new.wishes.is_encrypted = Some(false)), Err(Refusal::NeedsKey));
    assert_eq!(model.make("v", |new| new.key = key(old)), Err(Refusal::NeedsKey));
    model.make("v", |new| new.key = key(wrapper)).unwrap();
    model.make("v", |new| new.wishes.is_encrypted = Some(false)).expect("a repeat");

    let of = |name: &str| Some(CloneOf::Volume(name.into(), SnapshotId::from_bytes([9; 16])));
    let refusal = model.make("c", |new| new.clone_of = of("plain")).unwrap_err();
    assert_eq!(refusal.to_string(), "volume plain has no encryption, and its clones have to be alike");
    assert_eq!(model.make("c", |new| new.clone_of = of("v")).unwrap().key, key(wrapper));
    for (found, outcome) in [(old, Err(Refusal::KeyStoreInUse(2))), (wrapper, Ok(()))] {
        assert_eq!(
            model.decide(|it| keyring::configure(it, Some("https://vault.test"), &[found].into(), None)),
            outcome
        );
    }
    let decrypt = Wishes { is_encrypted: Some(false), ..Wishes::default() };
    assert!(model.decide(|cluster| options::update(cluster, "v", decrypt, &Default::default())).is_err());
}

#[test]
fn a_wrapped_key_opens_only_whole_and_with_its_wrapper() {
    let (key, with) = (DataKey([7; 64]), WrappingKey([1; 32]));
    let wrapped = WrappedKey::new(&key, (WrapperId::from_bytes([1; 16]), &with), [5; 12]);
    assert_eq!((wrapped.open(&with), wrapped.open(&WrappingKey([2; 32]))), (Some(key), None));
    assert_eq!(WrappedKey { id: KeyId::from_bytes([0; 16]), ..wrapped.clone() }.open(&with), None);
    assert_eq!(WrappedKey { sealed: Vec::new(), ..wrapped }.open(&with), None);
}

#[test]
fn rotation_follows_its_schedule_and_a_bad_one_is_refused() {
    let (mut model, _) = Model::with_nodes("2+1", 3);
    model.decide(|cluster| Ok(keyring::install(cluster, None, WrapperId::from_bytes([1; 16])))).unwrap();
    let mut next = |schedule: &str| {
        model.decide(|cluster| keyring::configure(cluster, None, &[].into(), Some(schedule)))?;
        Ok(keyring::next_rotation(&model.cluster().keyring))
    };
    // 1970 began on a Thursday.
    assert_eq!(next(" 0 3 * * 0 "), Ok(Some(Duration::from_hours(3 * 24 + 3))));
    assert_eq!((next("@weekly"), next("")), (Ok(Some(Duration::from_hours(3 * 24))), Ok(None)));
    for bad in ["weekly", "0 3 * *", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "é * * * *", "- - - - -", "1#  L W # ,"]
    {
        assert!(matches!(next(bad), Err(Refusal::Schedule(_))), "{bad}");
    }
}

#[test]
fn the_shares_of_a_pool_follow_demand_and_add_up_to_its_ceiling() {
    let (mut model, nodes) = Model::with_nodes("2+1", 3);
    model.set_pool(&PoolLimits { ceilings: [30_000, 0, 0, 0].into(), ..PoolLimits::default() }, Options::default());
    let pool = ["a", "b", "c"].map(|name| model.create(name, None).map(|_| model.publish(name).pool).unwrap())[0];
    for (demands, expected) in [
        ([1000, 1000, 1000], [10_000, 10_000, 10_000]),
        ([100, 1000, 1000], [3000, 13_500, 13_500]),
        ([0, 1000, 0], [200, 29_600, 200]),
        ([100, 200, 100], [9000, 12_000, 9000]),
    ] {
        for (node, demand) in nodes.iter().zip(demands) {
            model.cluster_mut().presence_mut(*node).demands = [(pool, [demand, 0, 0, 0].into())].into();
        }
        for (node, expected) in nodes.iter().zip(expected) {
            let share = desired::for_node(model.cluster(), *node, 0).allowances[&pool].share;
            assert!(share.commands.abs_diff(expected) <= 1 && share.bytes == 0, "{demands:?}: {share:?}");
        }
    }
}

#[test]
fn a_volume_that_gains_or_loses_its_hosts_concerns_all_nodes_only_if_its_pool_has_ceilings() {
    let (mut model, _) = Model::with_nodes("2+1", 8);
    let unpublished = model.create("a", None).unwrap();
    let published = model.publish("a");
    let concerned = |model: &Model, volume: &crate::model::Volume| {
        let change = crate::model::Change::Put(crate::model::Record::Volume(volume.clone()));
        desired::concerned_by(model.cluster(), &change).map(std::collections::BTreeSet::from_iter)
    };
    assert_eq!(concerned(&model, &unpublished), Some(published.exports.iter().map(|export| export.node).collect()));
    model.set_pool(&PoolLimits { ceilings: [30_000, 0, 0, 0].into(), ..PoolLimits::default() }, Options::default());
    assert_eq!(concerned(&model, &unpublished), None);
    assert_eq!(concerned(&model, &published), Some([].into()));
}

#[test]
fn a_subsystem_is_shared_up_to_its_limit_and_no_two_nodes_share_a_controller_id() {
    let (mut model, _) = Model::with_nodes("2+1", 5);
    let [a, b, c] = ["a", "b", "c"].map(|name| model.make(name, |new| new.wishes.max_namespaces = Some(2)).unwrap());
    assert!(a.nqn == b.nqn && a.sharing != b.sharing && c.nqn != a.nqn);
    for (ours, theirs) in a.exports.iter().flat_map(|ours| b.exports.iter().map(move |theirs| (ours, theirs))) {
        assert_eq!(ours.node == theirs.node, ours.controller_ids.contains(theirs.controller_ids.end()));
    }
    let guarded = Wishes { max_namespaces: Some(2), is_authenticated: Some(true), ..Wishes::default() };
    assert_ne!(model.make("d", |new| new.wishes = guarded).unwrap().nqn, c.nqn);
}

#[test]
fn a_pool_admits_only_its_hosts_and_lets_those_stay_that_are_in() {
    let (mut model, _) = Model::with_nodes("2+1", 3);
    model.create("v", None).unwrap();
    let before = model.publish("v");
    model.set_pool(
        &PoolLimits { allowed_hosts: ["nqn.good".into()].into(), ..PoolLimits::default() },
        Options::default(),
    );
    let mut admit =
        |host| model.decide(|cluster| publish(cluster, &Publication::new("v", host), "")).map(|_| model.volume("v"));
    assert_eq!(
        admit("nqn.bad").unwrap_err().to_string(),
        "pool default allows 1 host(s), and nqn.bad is not one of them"
    );
    assert_eq!(admit(HOST), Ok(before));
    assert_eq!(admit("nqn.good").unwrap().hosts.len(), 2);
}

#[test]
fn with_the_key_store_down_a_volume_goes_to_the_standby_that_has_its_key() {
    for (holder, head_dies) in [(0, true), (1, true), (0, false), (1, false)] {
        let (mut world, with) = (World::new("2+1", 4), WrappingKey([1; 32]));
        world.decide(|cluster| Ok(keyring::install(cluster, None, with.id()))).unwrap();
        let key = Some(WrappedKey::new(&DataKey([7; 64]), (with.id(), &with), [0; 12]));
        world.make("v", |new| (new.wishes.is_encrypted, new.key) = (Some(true), key)).unwrap();
        let volume = world.publish("v");
        let holder = volume.standbys().nth(holder).unwrap();
        world.puppet(holder).keyed.insert(volume.id);
        world.run(secs(1));
        if head_dies {
            world.kill(volume.head);
        }
        world.run(secs(if head_dies { 1 } else { 10 }));
        assert_eq!(world.volume("v").head, holder);
    }
}
