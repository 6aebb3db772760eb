//! What a volume's labels say of its claim, and the objects that bind a claim to a volume that exists.
//!
//! The labels go wherever the volume does: into backups, to its replica, and onto the devices.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use serde_json::{from_value, json};

use crate::{common::Labels, names::DRIVER};

/// The keys of the labels, in the order of [`Claim::texts`].
const KEYS: [&str; 9] = [
    "claim-namespace",
    "claim",
    "persistent-volume",
    "storage-class",
    "driver",
    "volume-mode",
    "fs-type",
    "access-modes",
    "capacity",
];

/// Whatever is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub persistent_volume: String,
    pub storage_class: String,
    pub driver: String,
    pub volume_mode: String,
    pub fs_type: String,
    /// With commas between.
    pub access_modes: String,
    /// A quantity. With dm-vdo it is less than the volume's size.
    pub capacity: String,
}

fn or<'a>(text: &'a str, usual: &'a str) -> &'a str {
    if text.is_empty() { usual } else { text }
}

impl Claim {
    fn texts(self) -> [String; KEYS.len()] {
        let Self {
            namespace,
            name,
            persistent_volume,
            storage_class,
            driver,
            volume_mode,
            fs_type,
            access_modes,
            capacity,
        } = self;
        [namespace, name, persistent_volume, storage_class, driver, volume_mode, fs_type, access_modes, capacity]
    }

    pub fn in_labels(labels: &Labels) -> Self {
        let [namespace, name, persistent_volume, storage_class, driver, volume_mode, fs_type, access_modes, capacity] =
            KEYS.map(|key| labels.get(key).cloned().unwrap_or_default());
        Self { namespace, name, persistent_volume, storage_class, driver, volume_mode, fs_type, access_modes, capacity }
    }

    /// An empty value takes a label away.
    pub fn labels(self) -> Labels {
        KEYS.into_iter().map(String::from).zip(self.texts()).collect()
    }

    /// `None` unless it is a CSI volume that is meant for a claim.
    pub fn of(volume: &PersistentVolume) -> Option<Self> {
        let spec = volume.spec.clone()?;
        let (claim, csi) = (spec.claim_ref?, spec.csi?);
        Some(Self {
            namespace: claim.namespace?,
            name: claim.name?,
            persistent_volume: volume.metadata.name.clone()?,
            storage_class: spec.storage_class_name.unwrap_or_default(),
            driver: csi.driver,
            volume_mode: spec.volume_mode.unwrap_or_default(),
            fs_type: csi.fs_type.unwrap_or_default(),
            access_modes: spec.access_modes.unwrap_or_default().join(","),
            capacity: spec.capacity.and_then(|mut capacity| capacity.remove("storage")).unwrap_or_default().0,
        })
    }

    /// Each is reserved for the other. `size_bytes` counts if the capacity is not known.
    pub fn binding(
        &self,
        handle: &str,
        size_bytes: u64,
        reclaim_policy: &str,
    ) -> (PersistentVolume, PersistentVolumeClaim) {
        let (size, driver, mode) =
            (size_bytes.to_string(), or(&self.driver, DRIVER), or(&self.volume_mode, "Filesystem"));
        let (storage, access_modes) =
            (or(&self.capacity, &size), or(&self.access_modes, "ReadWriteOnce").split(',').collect::<Vec<_>>());
        let fs_type = Some(&self.fs_type).filter(|fs_type| !fs_type.is_empty() && mode != "Block");
        let volume = json!({
            // Without it, no provisioner would delete the volume.
            "metadata": {"name": self.persistent_volume, "annotations": {"pv.kubernetes.io/provisioned-by": driver}},
            "spec": {
                "accessModes": access_modes,
                "capacity": {"storage": storage},
                "claimRef": {"namespace": self.namespace, "name": self.name},
                "csi": {"driver": driver, "volumeHandle": handle, "fsType": fs_type},
                "persistentVolumeReclaimPolicy": reclaim_policy,
                "storageClassName": self.storage_class,
                "volumeMode": mode,
            },
        });
        let claim = json!({
            "metadata": {"namespace": self.namespace, "name": self.name},
            "spec": {
                "accessModes": access_modes,
                "resources": {"requests": {"storage": storage}},
                "storageClassName": self.storage_class,
                "volumeMode": mode,
                "volumeName": self.persistent_volume,
            },
        });
        (from_value(volume).expect("it has the form of one"), from_value(claim).expect("it has the form of one"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_comes_back_from_its_labels_and_from_its_binding() {
        let texts = [
            "shop",
            "data",
            "pvc-1",
            "fast",
            "csi.example.com",
            "Filesystem",
            "xfs",
            "ReadWriteOnce,ReadOnlyMany",
            "2Gi",
        ];
        let claim =
            Claim::in_labels(&KEYS.into_iter().zip(texts).map(|(key, text)| (key.into(), text.into())).collect());
        assert_eq!(Claim::in_labels(&claim.clone().labels()), claim);
        assert_eq!(Claim::of(&claim.binding("a:b:c", 1, "Retain").0), Some(claim));
    }
}
