use varve_types::VolumeId;

use super::model::{GIB, HOST, Model};
use crate::{
    decide::{
        Refusal,
        publications::{Publication, publish, record_format, unpublish},
        volumes::{self, NewVolume},
    },
    model::Format,
};

fn model() -> Model {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    model.create("v", None).unwrap();
    model
}

fn at(generation: u64) -> Publication {
    Publication { generation: Some(generation), ..Publication::new("v", HOST) }
}

#[test]
fn a_call_from_a_replaced_controller_neither_grants_nor_revokes() {
    let mut model = model();
    model.decide(|cluster| publish(cluster, &at(1), "")).unwrap();
    model.decide(|cluster| unpublish(cluster, &at(2))).unwrap();
    model.reload();
    assert!(matches!(publish(model.cluster(), &at(1), ""), Err(Refusal::Outdated { present: 2, asked: 1, .. })));
    model.decide(|cluster| publish(cluster, &at(4), "")).unwrap();
    assert!(matches!(unpublish(model.cluster(), &at(2)), Err(Refusal::Outdated { present: 4, asked: 2, .. })));
    assert!(model.volume("v").hosts.contains(HOST));
}

#[test]
fn a_format_is_recorded_only_by_an_allowed_host_and_never_undone() {
    let mut model = model();
    let record = |model: &mut Model, format| model.decide(|cluster| record_format(cluster, "v", HOST, format));
    assert!(matches!(record(&mut model, Format::Begun), Err(Refusal::NotPublished { .. })));
    model.decide(|cluster| publish(cluster, &at(1), "")).unwrap();
    record(&mut model, Format::Begun).unwrap();
    // A host that was let in by hand may use what mkfs has left.
    model.publish("v");
    model.reload();
    assert_eq!(model.volume("v").format, Format::Done);
    assert!(matches!(record(&mut model, Format::Begun), Err(Refusal::Formatted(_))));
}

#[test]
fn a_volume_gets_the_id_and_the_head_that_it_asks_for_if_they_are_free() {
    let (mut model, nodes) = Model::with_nodes("2+1", 4);
    model.cluster_mut().spec.settings.max_volumes_per_node = 1;
    let preferred_node = model.cluster().nodes[&nodes[2]].name.clone();
    let mut create = |id: u8, name: &str| {
        let new = NewVolume::new(VolumeId::from_bytes([id; 16]), name, GIB, "default");
        let new = NewVolume { preferred_node: preferred_node.clone(), ..new };
        model.decide(|cluster| volumes::create(cluster, &new)).map(|_| model.volume(name).head)
    };
    assert_eq!(create(1, "a").unwrap(), nodes[2]);
    assert!(matches!(create(1, "b"), Err(Refusal::IdTaken(_))));
    assert!([(2, "b"), (3, "c"), (4, "d")].into_iter().all(|(id, name)| create(id, name).unwrap() != nodes[2]));
    assert!(create(5, "e").unwrap_err().to_string().contains("volumes on each node"));
}
