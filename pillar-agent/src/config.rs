//! The pools that the agent is given, in the form of a PillarStore's `backend`.

use serde::Deserialize;
use varve_proto::names::check_name;

use crate::{lvm::VolumeGroup, pool::Pool, zfs::Dataset};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    lvm: Option<Lvm>,
    zfs: Option<Zfs>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Lvm {
    volume_group: String,
    thin_pool: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Zfs {
    pool: String,
    parent_dataset: Option<String>,
}

pub(crate) fn parse(text: &str) -> Result<Vec<Pool>, String> {
    let first_line = |error: serde_saphyr::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
    let mut pools = Vec::<Pool>::new();
    for entry in serde_saphyr::from_str::<Vec<Entry>>(text).map_err(first_line)? {
        let pool = match (entry.lvm, entry.zfs) {
            (Some(Lvm { volume_group, thin_pool }), None) => {
                Pool::Lvm(VolumeGroup { name: volume_group, thin_pool: thin_pool.unwrap_or_default() })
            }
            (None, Some(Zfs { pool, parent_dataset })) => {
                Pool::Zfs(Dataset { pool, parent: parent_dataset.unwrap_or_default().trim_matches('/').into() })
            }
            _ => return Err("each entry has either lvm or zfs".into()),
        };
        for name in pool.place().split_terminator('/').chain([pool.name()]) {
            check_name("pool", name).map_err(|error| error.to_string())?;
        }
        if pools.iter().any(|other| (other.backend(), other.name()) == (pool.backend(), pool.name())) {
            return Err(format!("the pool {} is there twice", pool.name()));
        }
        pools.push(pool);
    }
    Ok(pools)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn backends_are_read_as_people_type_them_or_refused_with_the_cause() {
        let pools = parse(
            "\u{feff}- lvm: {volumeGroup: 01, thinPool: thin}\r\n- zfs:\r\n    pool: tank\r\n    parentDataset: /a/b/\r\n",
        );
        let places: Vec<_> = pools.unwrap().iter().map(|pool| format!("{}:{}", pool.name(), pool.place())).collect();
        assert_eq!(places, ["01:thin", "tank:a/b"]);
        for (text, cause) in [
            ("[{}]", "either lvm or zfs"),
            ("[{lvm: {volumeGroup: a}, zfs: {pool: b}}]", "either lvm or zfs"),
            ("[{lvm: {volumeGroup: a, thinpool: b}}]", "thinpool"),
            ("[{lvm: {volumeGroup: --all}}]", "not a valid pool name"),
            ("[{zfs: {pool: a}}, {zfs: {pool: a, parentDataset: b}}]", "twice"),
        ] {
            assert!(parse(text).err().is_some_and(|error| error.contains(cause)), "{text}");
        }
    }
}
