//! What the control plane knows of backups, replication and a recovery while it runs, and does not store.

use std::collections::BTreeMap;

use varve_types::{DeviceId, Sighting, SurveyPage, VolumeId};

use super::TaskId;

/// Twice what the largest cluster could have on one device.
const MAX_SIGHTINGS: usize = 512 << 10;

#[derive(Clone, Debug, Default)]
pub struct Memo {
    /// Why a volume's round has failed or waits.
    pub round_troubles: BTreeMap<VolumeId, String>,
    pub task_notes: BTreeMap<TaskId, TaskNote>,
    pub backups_revision: u64,
    pub survey: Option<Survey>,
}

/// Of work that the control plane does with the store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskNote {
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub waiting_for: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub number: u64,
    /// The number of the page that comes next, and the sightings so far.
    unfinished: BTreeMap<DeviceId, (u32, Vec<Sighting>)>,
    pub answers: BTreeMap<DeviceId, Vec<Sighting>>,
}

impl Survey {
    pub fn new(number: u64) -> Self {
        Self { number, ..Self::default() }
    }

    /// False if the page does not follow the device's last, which then begins again.
    pub fn take(&mut self, SurveyPage { survey, device, number, is_last, sightings }: SurveyPage) -> bool {
        let (next, mut all) = self.unfinished.remove(&device).filter(|_| number > 0).unwrap_or_default();
        all.extend(sightings);
        let fits = (survey, number) == (self.number, next) && all.len() <= MAX_SIGHTINGS;
        match (fits, is_last) {
            (true, true) => _ = self.answers.insert(device, all),
            (true, false) => _ = self.unfinished.insert(device, (next.saturating_add(1), all)),
            (false, _) => {}
        }
        fits
    }
}
