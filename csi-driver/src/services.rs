//! The parameters that choose a volume's services. They come from its class, its claim and its attributes class.

use varve_crds::{common::Labels, names::CLAIM_PREFIX};
use varve_proto::v1::{Priority, VolumeOptions};
use varve_types::{PriorityClass, SectorSize, size};

use crate::{
    parameters::{number, switch},
    reduction::Reduction,
};

/// The key of the label that allowed workers have.
pub(crate) const NODE_SELECTOR: &str = "dhchap_node_selector";

/// In the order of [`varve_types::Rates`], each with its unit.
const CEILINGS: [(&str, u64); 4] = [
    ("max_iops", 1),
    ("max_mbytes_per_sec", 1 << 20),
    ("max_read_mbytes_per_sec", 1 << 20),
    ("max_write_mbytes_per_sec", 1 << 20),
];

fn usual_spelling(key: &str) -> &str {
    match key {
        "qos_rw_iops" => CEILINGS[0].0,
        "qos_rw_mbytes" => CEILINGS[1].0,
        "qos_r_mbytes" => CEILINGS[2].0,
        "qos_w_mbytes" => CEILINGS[3].0,
        "lvol_priority_class" => "priority_class",
        "dhchap_node_label" => NODE_SELECTOR,
        key => key,
    }
}

/// By their usual spellings, and without those that are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Services(pub(crate) Labels);

fn apply(options: &mut VolumeOptions, key: &str, value: &str) -> Result<(), String> {
    match key {
        "encryption" => options.encrypted = Some(switch(value)?),
        "compression" => options.compressed = Some(switch(value)?),
        "client_compression" => options.client_compression = Some(switch(value)?),
        "client_deduplication" => options.client_deduplication = Some(switch(value)?),
        "priority_class" => options.set_priority(Priority::from(value.parse::<PriorityClass>()?)),
        "max_namespace_per_subsys" => options.max_namespaces = Some(number(value)?),
        "sector_size" => {
            let sector = size::parse(value)?.try_into().ok().and_then(SectorSize::new);
            options.sector_bytes = Some(sector.ok_or("write 4096 or 512")?.bytes());
        }
        NODE_SELECTOR
            if value.len() <= 317 && value.chars().all(|c| c.is_ascii_alphanumeric() || "./-_".contains(c)) =>
        {
            options.authenticated = Some(true);
        }
        NODE_SELECTOR => return Err("write the key of a label".into()),
        _ => {
            let index = CEILINGS.iter().position(|(name, _)| *name == key).ok_or("there is no such parameter")?;
            let mut ceilings = options.ceilings.unwrap_or_default().into_array();
            ceilings[index] = Some(number::<u64>(value)?.saturating_mul(CEILINGS[index].1));
            options.ceilings = Some(ceilings.into());
        }
    }
    Ok(())
}

impl Services {
    pub(crate) fn is_mutable(key: &str) -> bool {
        let key = usual_spelling(key);
        ["compression", "priority_class"].contains(&key) || CEILINGS.iter().any(|it| it.0 == key)
    }

    pub(crate) fn take(&mut self, key: &str, value: &str) -> Result<(), String> {
        let key = usual_spelling(key);
        match apply(&mut VolumeOptions::default(), key, value) {
            // Only its key has to be right.
            _ if value.is_empty()
                && ["0", "512", "false"].iter().any(|it| apply(&mut Default::default(), key, it).is_ok()) =>
            {
                return Ok(());
            }
            outcome => outcome?,
        }
        match self.0.insert(key.into(), value.into()).filter(|before| before != value) {
            Some(before) => Err(format!("its other spelling says {before}")),
            None => Ok(()),
        }
    }

    /// Those that a claim's annotations ask for.
    fn of_claim(annotations: &Labels) -> Result<Self, String> {
        let mut services = Self::default();
        for key in CEILINGS.map(|(key, _)| key) {
            let annotation = format!("{CLAIM_PREFIX}{}", key.replace('_', "-"));
            let Some(value) = annotations.get(&annotation).map(|value| value.trim()) else { continue };
            services.take(key, value).map_err(|why| format!("annotation {annotation} is {value:.100?}: {why}"))?;
        }
        Ok(services)
    }

    /// For a class's: a claim overrides those, and an attributes class both. The size of the volume depends on its
    /// reduction, so that is always spelled out.
    pub(crate) fn settle(mut self, usual: Reduction, claim: &Labels, attributes: &Self) -> Result<Self, String> {
        let usual = if let Reduction::Vdo { compresses, deduplicates } = usual {
            [compresses, deduplicates]
        } else {
            [false; 2]
        };
        for (key, is_on) in ["client_compression", "client_deduplication"].into_iter().zip(usual) {
            self.0.entry(key.into()).or_insert(is_on.to_string());
        }
        self.0.extend(Self::of_claim(claim)?.0.into_iter().chain(attributes.0.clone()));
        Ok(self)
    }

    pub(crate) fn options(&self) -> Result<VolumeOptions, String> {
        let mut options = VolumeOptions::default();
        for (key, value) in &self.0 {
            apply(&mut options, key, value).map_err(|why| format!("parameter {key:.100}: {why}"))?;
        }
        Ok(options)
    }
}
