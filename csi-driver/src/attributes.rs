//! The parameters of a VolumeAttributesClass: what can be changed of a volume in use.

use std::collections::{BTreeMap, HashMap};

use varve_types::Scheme;

use crate::{
    parameters::{KUBERNETES_PREFIX, Parameters, switch},
    services::Services,
};

const SCHEME_KEYS: [&str; 4] = ["distr_ndcs", "distr_npcs", "dataLayout.dataChunks", "dataLayout.parityChunks"];

#[derive(Debug, Default)]
pub(crate) struct Attributes {
    pub(crate) services: Services,
    pub(crate) scheme: Option<Scheme>,
    pub(crate) flattens: bool,
}

impl Attributes {
    pub(crate) fn parse(given: &HashMap<String, String>) -> Result<Self, String> {
        let (mut as_in_a_class, mut flattens) = (HashMap::new(), false);
        for (key, value) in given.iter().collect::<BTreeMap<_, _>>() {
            let complain = |why: &str| format!("parameter {key:.100} is {value:.100?}: {why}");
            if key == "flatten" {
                flattens = switch(value.trim()).map_err(|why| complain(&why))?;
            } else if Services::is_mutable(key) || SCHEME_KEYS.contains(&key.as_str()) {
                as_in_a_class.insert(key.clone(), value.clone());
            } else if !key.starts_with(KUBERNETES_PREFIX) {
                return Err(complain(
                    "only the ceilings, priority_class, compression, the scheme and flatten can change",
                ));
            }
        }
        let Parameters { services, scheme, .. } = Parameters::parse(&as_in_a_class)?;
        Ok(Self { services, scheme, flattens })
    }
}
