use std::time::Duration;

use futures_util::future::join_all;
use varve_control_plane::model::{Cluster, Wishes};
use varve_types::PriorityClass;

use super::{MINUTE, SECOND, holds, scenario};
use crate::{Command, Shape, Volume, World};

/// How many reads four hosts complete in `span`.
async fn reads(world: &World, volume: &std::rc::Rc<Volume>, span: Duration) -> u32 {
    let end = world.runtime.now() + span;
    let work = async |_| {
        let mut count = 0;
        while world.runtime.now() < end {
            world.demand(volume, Command::Read(0..1)).await;
            count += 1;
        }
        count
    };
    join_all((0..4).map(work)).await.into_iter().sum()
}

#[test]
fn ceilings_hold_on_one_head_and_across_two_and_after_a_failover() {
    scenario(1, Shape::plain("2+1", 4), async |world, first| {
        let second = world.create_volume(256).unwrap();
        world.demand(&second, Command::Write(0..1)).await;
        assert_ne!(world.head(first).unwrap().index, world.head(&second).unwrap().index);
        world.limit_pool([300, 0, 0, 0].into());
        world.change_options(first, Wishes { ceilings: [Some(50), None, None, None].into(), ..Wishes::default() });
        for _ in 0..2 {
            // The shares follow the demand within seconds.
            let both = async |span| join_all([first, &second].map(|volume| reads(world, volume, span))).await;
            both(4 * SECOND).await;
            let counts = both(10 * SECOND).await;
            assert!(counts[0].abs_diff(500) <= 25 && (counts[0] + counts[1]).abs_diff(3000) <= 150, "{counts:?}");
            let head = world.head(first).unwrap();
            head.crash();
            world.demand(first, Command::Read(0..1)).await;
            world.start(&head);
            world.wait_for_health().await;
        }
    });
}

#[test]
fn a_lower_class_gives_way_to_a_busy_one_without_starving() {
    scenario(1, Shape::plain("2+1", 4), async |world, urgent| {
        let (other, head) = (world.create_volume(256).unwrap(), world.head(urgent).unwrap());
        world.demand(&other, Command::Write(0..1)).await;
        world.eventually("no move", MINUTE, || holds(world.migrate(&other, &head))).await;
        world
            .eventually("no move", MINUTE, || holds(world.head(&other).is_some_and(|it| it.index == head.index)))
            .await;
        let both = async || join_all([urgent, &other].map(|volume| reads(world, volume, SECOND))).await;
        both().await;
        let equals = both().await;
        world.change_options(urgent, Wishes { priority: Some(PriorityClass::High), ..Wishes::default() });
        both().await;
        let ranked = both().await;
        assert!((equals[1] / 50..equals[1] / 3).contains(&ranked[1]), "{ranked:?} after {equals:?}");
        assert!(ranked[0] >= equals[0] * 9 / 10, "{ranked:?} after {equals:?}");
        reads(world, &other, SECOND).await;
        assert!(reads(world, &other, SECOND).await >= equals[1] * 9 / 10);
    });
}

#[test]
fn an_encrypted_volume_fails_over_without_its_key_store_and_a_closed_one_waits_for_it() {
    let mut shape = Shape::plain("2+1", 4);
    (shape.options.is_encrypted, shape.options.is_compressed) = (true, true);
    scenario(2, shape, async |world, volume| {
        world.plane.key_store_is_down.set(true);
        world.plane.crash();
        world.start_plane();
        let head = world.head(volume).unwrap();
        head.crash();
        world.demand(volume, Command::Write(3..9)).await;
        world.read_everything().await;
        world.start(&head);

        assert!(world.unpublish(volume));
        let is_forgotten = |cluster: &Cluster| holds(cluster.presence.values().all(|node| node.keyed.is_empty()));
        world.eventually("a node keeps the key of a closed volume", MINUTE, || world.inspect(is_forgotten)).await;
        assert!(world.publish(volume));
        assert_eq!(world.host(volume).complete(Command::Read(0..16), MINUTE).await, None);
        let snapshot = world.take_snapshot(volume).unwrap();
        world.eventually("a snapshot needs the key", MINUTE, || holds(world.is_ready(&snapshot) == Some(true))).await;
        world.plane.key_store_is_down.set(false);
        world.read_snapshots().await;
    });
}
