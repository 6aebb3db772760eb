//! PillarProtocol.

use crate::{
    common::{Conditions, number},
    schema::{parts, requires},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "pillar-csi.bhyoo.com", version = "v1alpha1", kind = "PillarProtocol")]
    #[kube(status = "PillarProtocolStatus", derive = "PartialEq")]
    #[kube(doc = "How volumes are exported. Any number of classes may share it.")]
    #[kube(printcolumn(name = "Classes", type_ = "integer", json_path = ".status.storageClassCount"))]
    #[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    pub struct PillarProtocolSpec {
        pub protocol: Protocol,
    }

    #[schemars(transform = requires("has(self.nvmeofTcp)", "set nvmeofTcp, the only protocol", None))]
    pub struct Protocol {
        pub nvmeof_tcp: Option<NvmeTcp>,
    }

    pub struct NvmeTcp {
        #[serde(default = "number::<4420>")]
        #[schemars(range(min = 1))]
        pub port: u16,
        /// Lets in only the workers that a volume is attached to. Without it, whoever reaches the port can write.
        #[serde(default)]
        pub acl: bool,
        #[serde(flatten)]
        pub tuning: Tuning,
    }

    pub struct Tuning {
        /// The depth that hosts ask for each queue. They get at most 128.
        #[schemars(range(min = 16, max = 1024))]
        pub max_queue_size: Option<u16>,
        /// The largest write that comes with its command. At most 32768 count, which is also the default.
        #[schemars(range(min = 1024))]
        pub in_capsule_data_size: Option<u32>,
        /// The seconds after which a host gives a silent agent up, and fails I/O. Unset, it never does.
        pub ctrl_loss_tmo: Option<u32>,
        /// The seconds between its attempts to reconnect. Unset or 0, it is 1.
        pub reconnect_delay: Option<u32>,
    }

    #[schemars(transform = requires("has(self.nvmeofTcp)", "set nvmeofTcp, the only protocol", None))]
    pub struct ProtocolOverrides {
        pub nvmeof_tcp: Option<Tuning>,
    }

    pub struct PillarProtocolStatus {
        /// The PillarStorageClasses that refer to it.
        pub storage_class_count: Option<u32>,
        /// The agents of their stores.
        pub active_agents: Option<Vec<String>>,
        /// Ready.
        pub conditions: Conditions,
    }
}

impl Protocol {
    pub fn nvme(&self) -> NvmeTcp {
        self.nvmeof_tcp.clone().unwrap_or_default()
    }

    /// The error begins with the path of its field.
    pub fn apply(&mut self, overrides: ProtocolOverrides) -> Result<(), String> {
        let (Some(NvmeTcp { tuning, .. }), Some(more)) = (&mut self.nvmeof_tcp, overrides.nvmeof_tcp) else {
            return Err("nvmeofTcp: it is the only protocol, and has to be set".into());
        };
        if more.max_queue_size.is_some_and(|size| !(16..=1024).contains(&size)) {
            return Err("nvmeofTcp.maxQueueSize: write 16 to 1024".into());
        }
        if more.in_capsule_data_size.is_some_and(|bytes| bytes < 1024) {
            return Err("nvmeofTcp.inCapsuleDataSize: write 1024 or more".into());
        }
        *tuning = Tuning {
            max_queue_size: more.max_queue_size.or(tuning.max_queue_size),
            in_capsule_data_size: more.in_capsule_data_size.or(tuning.in_capsule_data_size),
            ctrl_loss_tmo: more.ctrl_loss_tmo.or(tuning.ctrl_loss_tmo),
            reconnect_delay: more.reconnect_delay.or(tuning.reconnect_delay),
        };
        Ok(())
    }
}
