//! Running an operation to one of its steps, and doing the worst to it there.
//!
//! An admission policy refuses to store that the operation has passed the step that its annotation names. So the step
//! has done all its work, and the operator has no record of that.

use std::fmt;

use serde_json::{Value, json};

use super::{
    lab::{Audit, Lab, resource, text},
    operator::Operator,
};
use crate::harness::wait_until;

const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: hold}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [storage.simplyblock.io], apiVersions: ["*"], operations: [UPDATE], resources: ["*/status"]}]
  variables:
    - {name: step, expression: "object.metadata.?annotations.?hold.orValue('none')"}
  validations:
    - expression: >
        oldObject.?status.?step.?state.orValue('') != variables.step
        || object.status.step.state == variables.step && object.status.phase != 'Succeeded'
      messageExpression: "'held in ' + variables.step + '.'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: hold}
spec: {policyName: hold, validationActions: [Deny]}
"#;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Ordeal {
    /// The deadline of that step passes.
    Overrun(&'static str),
    Abort(&'static str),
    /// The operator is killed at every step, and an abort is tried at each that does not allow one. It succeeds.
    Walk,
}

pub(super) struct Script {
    pub(super) kind: &'static str,
    /// In order, with spaces between. A `!` follows those that cannot be aborted.
    pub(super) steps: &'static str,
}

impl Script {
    /// Each with whether it can be aborted.
    fn steps(&self) -> Vec<(&'static str, bool)> {
        self.steps.split(' ').map(|step| (step.trim_end_matches('!'), !step.ends_with('!'))).collect()
    }

    fn has_abort(&self) -> bool {
        self.kind != "VolumeGroupSnapshotOps"
    }

    pub(super) fn ordeals(&self) -> Vec<Ordeal> {
        let aborts = self.steps().into_iter().filter(|(_, allows)| *allows && self.has_abort());
        let overrun = Ordeal::Overrun(self.steps()[0].0);
        [overrun].into_iter().chain(aborts.map(|(step, _)| Ordeal::Abort(step))).chain([Ordeal::Walk]).collect()
    }
}

/// An operation, which shows as its path.
pub(super) struct Op {
    plural: String,
    pub(super) name: String,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.plural, self.name)
    }
}

impl Op {
    pub(super) fn named(kind: &str, name: &str) -> Self {
        Self { plural: kind.to_ascii_lowercase(), name: name.into() }
    }

    /// Waits until it has ended and let go of its target.
    pub(super) fn await_end(&self, lab: &Lab, phase: &str) -> Value {
        let has_ended = |it: &Value| !it["status"]["completedAt"].is_null() && it["metadata"]["finalizers"].is_null();
        let mut ended = lab.await_object(&self.to_string(), "has ended", has_ended);
        assert_eq!(ended["status"]["phase"], phase, "{self}: {}", ended["status"]);
        ended["status"].take()
    }
}

pub(super) struct Rehearsal<'a> {
    lab: &'a Lab,
    pub(super) operator: Operator,
    audit: Audit,
    made: usize,
}

impl<'a> Rehearsal<'a> {
    pub(super) fn start(lab: &'a Lab) -> Self {
        lab.apply(POLICY);
        Self { lab, operator: Operator::start(lab, "first"), audit: lab.audit(), made: 0 }
    }

    pub(super) fn create(&mut self, kind: &str, spec: &Value, hold: &str) -> Op {
        self.made += 1;
        let op = Op::named(kind, &format!("{}-{}", text(&spec["action"]).to_ascii_lowercase(), self.made));
        let mut manifest = resource(kind, &op.name, spec);
        manifest["metadata"]["annotations"] = json!({"hold": hold});
        self.lab.apply(&manifest.to_string());
        op
    }

    /// Undisturbed.
    pub(super) fn perform(&mut self, kind: &str, spec: &Value) -> Value {
        self.create(kind, spec, "none").await_end(self.lab, "Succeeded")
    }

    fn hold(&self, op: &Op, step: &str) {
        self.lab.merge(&op.to_string(), &json!({"metadata": {"annotations": {"hold": step}}}));
    }

    fn await_passing(&mut self, op: &Op, step: &str, help: &dyn Fn(&str)) {
        let (lab, words) = (self.lab, format!("held in {step}."));
        let status = || {
            let status = lab.get(&op.to_string())["status"].take();
            assert!(status["completedAt"].is_null(), "{op} has ended before it passed {step}: {status}");
            status
        };
        wait_until(&format!("{op} is in {step}"), || status()["step"]["state"] == step);
        help(step);
        let is_refusal =
            |it: &Value| it["objectRef"]["name"] == op.name && text(&it["responseStatus"]["message"]).contains(&words);
        wait_until(&format!("{op} has passed {step}"), || {
            status().is_object() && self.audit.news().iter().any(is_refusal)
        });
    }

    fn an_abort_is_too_late(&self, op: &Op, has_abort: bool) {
        let (lab, path) = (self.lab, op.to_string());
        wait_until("the webhook answers", || match lab.offer(&format!("delete {path} --dry-run=server"), "") {
            Err(reason) if reason.contains("failed calling webhook") => false,
            outcome => {
                outcome.as_ref().is_err_and(|it| it.contains("cannot be aborted")) || panic!("{op}: {outcome:?}")
            }
        });
        if has_abort {
            lab.merge(&path, &json!({"spec": {"abort": true}}));
            lab.await_object(&path, "carries on", |it| {
                assert_eq!(it["status"]["phase"], "Running");
                it["status"]["observedGeneration"] == it["metadata"]["generation"]
                    && text(&it["status"]["message"]).starts_with("the abort arrived too late")
            });
            lab.merge(&path, &json!({"spec": {"abort": false}}));
        }
    }

    /// `help` is told of each step that is reached, and does what that waits for. Returns the last status.
    pub(super) fn undergo(&mut self, script: &Script, ordeal: Ordeal, spec: &Value, help: &dyn Fn(&str)) -> Value {
        let (lab, steps) = (self.lab, script.steps());
        let op = self.create(script.kind, spec, steps[0].0);
        eprintln!("{op}: {ordeal:?}");
        for (step, allows_abort) in steps {
            self.hold(&op, step);
            self.await_passing(&op, step, help);
            match ordeal {
                Ordeal::Walk => {
                    if !allows_abort {
                        self.an_abort_is_too_late(&op, script.has_abort());
                    }
                    self.operator.kill_and_restart();
                }
                Ordeal::Abort(at) if at == step => {
                    lab.merge(&op.to_string(), &json!({"spec": {"abort": true}}));
                    return self.await_events(&op, "Aborted", &["OperationStarted", "OperationAborted"]);
                }
                Ordeal::Overrun(at) if at == step => {
                    lab.merge(
                        &format!("{op}/status"),
                        &json!({"status": {"step": {"deadline": "2020-01-01T00:00:00Z"}}}),
                    );
                    return self.await_events(&op, "Failed", &["StepDeadlineExceeded", "OperationFailed"]);
                }
                _ => {}
            }
        }
        self.hold(&op, "none");
        self.await_events(&op, "Succeeded", &["OperationSucceeded"])
    }

    fn await_events(&self, op: &Op, phase: &str, reasons: &[&str]) -> Value {
        let status = op.await_end(self.lab, phase);
        // Those of what is in no namespace are in `default`.
        for reason in reasons.iter().filter(|_| op.plural != "persistentvolumeops") {
            self.lab.await_event(&op.name, reason);
        }
        status
    }
}
