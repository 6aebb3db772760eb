//! Kubernetes's API for snapshots, which is an add-on, and the driver's entries in it.

use std::{collections::HashMap, sync::Mutex};

use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::{Value, json};

use crate::{Result, children::MANAGED_BY, context::Context};

pub(crate) const SNAPSHOTS: &str = "snapshot.storage.k8s.io";
pub(crate) const GROUP_SNAPSHOTS: &str = "groupsnapshot.storage.k8s.io";

pub(crate) fn resource(group: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SnapshotApi {
    Volumes,
    Groups,
    /// Lists of changed blocks, for backup tools.
    Metadata,
}

/// The definition under which a class was last made or removed, and as what it was made.
type Offer = (String, Option<Value>);

#[derive(Default)]
pub(crate) struct Offered(Mutex<HashMap<(SnapshotApi, String), Offer>>);

impl SnapshotApi {
    pub(crate) const ALL: [Self; 3] = [Self::Volumes, Self::Groups, Self::Metadata];

    fn class(self) -> ApiResource {
        let (group, version, kind) = match self {
            Self::Volumes => (SNAPSHOTS, "v1", "VolumeSnapshotClass"),
            Self::Groups => (GROUP_SNAPSHOTS, "v1", "VolumeGroupSnapshotClass"),
            Self::Metadata => ("cbt.storage.k8s.io", "v1beta1", "SnapshotMetadataService"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }

    /// The name of the CRD that stands for all of it.
    pub(crate) fn definition(self) -> String {
        let ApiResource { plural, group, .. } = self.class();
        format!("{plural}.{group}")
    }

    /// The UID of its CRD, if the cluster serves it.
    pub(crate) fn served(self, context: &Context) -> Option<String> {
        let definition = context.caches.snapshot_apis[&self].get(&self.definition())?;
        let mut conditions = definition.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let is_served = conditions.any(|condition| condition.type_ == "Established" && condition.status == "True")
            && definition.spec.versions.iter().any(|version| version.name == self.class().version && version.served)
            && definition.metadata.deletion_timestamp.is_none();
        definition.uid().filter(|_| is_served)
    }

    /// Makes or removes the class that has the driver's name, and says whether snapshots can be had. A class that
    /// exists is never changed, so that an administrator can edit it, and only the operator's own is removed.
    pub(crate) async fn offer(self, context: &Context, driver: &str, is_wanted: bool) -> Result<bool> {
        self.offer_as(context, driver, is_wanted.then(|| json!({"driver": driver, "deletionPolicy": "Delete"}))).await
    }

    pub(crate) async fn offer_as(self, context: &Context, driver: &str, body: Option<Value>) -> Result<bool> {
        let is_wanted = body.is_some();
        let Some(definition) = self.served(context) else { return Ok(false) };
        let offered = || context.offered.0.lock().expect("nothing panics while it holds the map");
        let (key, state) = ((self, driver.to_owned()), (definition, body.clone()));
        if offered().get(&key) == Some(&state) {
            return Ok(is_wanted);
        }
        let resource = self.class();
        let classes = Api::<DynamicObject>::all_with(context.client.clone(), &resource);
        let mut present = classes.get_opt(driver).await?;
        // Only a service has a spec. Nobody can use one with an old address or authority.
        let is_due_to_go = |class: &mut DynamicObject| {
            class.labels().get(MANAGED_BY.0).is_some_and(|by| by == MANAGED_BY.1)
                && body.as_ref().is_none_or(|body| body["spec"] != class.data["spec"])
        };
        if present.take_if(is_due_to_go).is_some() {
            classes.delete_opt(driver, &DeleteParams::background()).await?;
        }
        if let (None, Some(body)) = (present, body) {
            let mut class = DynamicObject::new(driver, &resource).data(body);
            class.labels_mut().insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
            // A default counts only among the classes of one driver.
            let default = resource.group.replace("k8s.io", "kubernetes.io/is-default-class");
            class.annotations_mut().extend((self != Self::Metadata).then(|| (default, "true".into())));
            classes.create(&PostParams::default(), &class).await?;
        }
        offered().insert(key, state);
        Ok(is_wanted)
    }
}
