//! Certificates: their renewal, and the two outside authorities, for which openssl stands in.

use std::{fs, process::Command};

use serde_json::json;

use super::{
    lab::{Lab, PROGRAMS, text},
    operator::Operator,
};
use crate::{
    can_run,
    harness::{VARVE, stdout, succeeds, wait_until},
    site::{Daemon, Network},
};

/// As much of cert-manager's definition as the API server needs.
const CERTIFICATES: &str = r#"{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
    "metadata": {"name": "certificates.cert-manager.io"},
    "spec": {"group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": "Certificate", "plural": "certificates"},
        "versions": [{"name": "v1", "served": true, "storage": true,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}"#;

/// Writes NAME.crt and NAME.key, and a Secret with that name.
fn issue(lab: &Lab, name: &str, flags: &str) {
    let line = format!("req -x509 -newkey rsa:2048 -noenc -subj /CN={name} -keyout {name}.key -out {name}.crt {flags}");
    stdout(Command::new("openssl").args(line.split_whitespace()).current_dir(lab.file("")));
    let path = lab.file(name).display().to_string();
    lab.apply(
        &lab.kubectl(&format!("create secret tls {name} --cert {path}.crt --key {path}.key --dry-run=client -o json")),
    );
}

#[test]
fn certificates_come_from_the_named_authorities_and_are_renewed() {
    const LAB: &str = "the certificates' lab";
    let Some(network) = can_run(LAB, &PROGRAMS, "/proc/self").then(|| Network::enter(LAB)).flatten() else { return };
    let lab = Lab::without_workers(&network);
    lab.apply(CERTIFICATES);
    let plane = json!({"spec": {"tls": {"provider": "OpenShift"}}});
    lab.install_chart(&json!({"certificates": {"clusterIssuer": "company", "days": 3}, "controlPlane": plane}));
    let operator = Operator::start(&lab, "first");
    let awaits = |what: &str| lab.await_message("controlplanes/simplyblock", &format!("waiting for the {what}"));

    awaits("Secret varve-issued-authority");
    let fields = "{.spec.issuerRef.name},{.spec.isCA},{.spec.secretName}";
    let asked = lab.kubectl(&format!("get certificates.cert-manager.io varve-issued-authority -o jsonpath={fields}"));
    assert_eq!(asked, "company,true,varve-issued-authority");
    issue(&lab, "company", "");
    issue(&lab, "varve-issued-authority", "-CA company.crt -CAkey company.key");

    awaits("Secret varve-control-plane-serving");
    assert!(
        lab.kubectl("get service varve-control-plane -o yaml")
            .contains("serving-cert-secret-name: varve-control-plane-serving")
    );
    issue(&lab, "service-ca", "");
    let leaf = "-CA service-ca.crt -CAkey service-ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:";
    issue(&lab, "varve-control-plane-serving", &format!("{leaf}varve-control-plane.varve.svc"));
    awaits("ConfigMap openshift-service-ca.crt");
    lab.kubectl(&format!(
        "create configmap openshift-service-ca.crt --from-file {}",
        lab.file("service-ca.crt").display()
    ));

    let (admin, own) = (lab.mount("varve-admin"), lab.mount("varve-control-plane"));
    fs::write(format!("{admin}/client.toml"), "control_plane = '127.0.0.1:14400'\ntls_dir = '.'").unwrap();
    let line = format!("run control-plane --listen 127.0.0.1:14400 --tls-dir {own} --store-dir {own}/store");
    let _plane = Daemon(Command::new(VARVE).args(line.split(' ')).spawn().unwrap());
    let is_admitted = || succeeds(Command::new(VARVE).args(["--config", &admin, "cluster", "list"]));
    wait_until("the control plane answers", is_admitted);
    let trusted = |dir: &str| fs::read_to_string(format!("{dir}/ca.crt")).unwrap();
    assert_eq!(
        [trusted(&admin), trusted(&own)],
        ["service-ca.crt", "varve-issued-authority.crt"].map(|it| fs::read_to_string(lab.file(it)).unwrap())
    );

    // With a longer validity, less than a third of it is left.
    let template =
        || lab.kubectl("get statefulset varve-control-plane -o jsonpath={.spec.template.metadata.annotations}");
    let (before, certificate) = (template(), lab.get("secrets/varve-admin")["data"]["tls.crt"].clone());
    drop(operator);
    lab.upgrade_chart("--set certificates.days=30");
    let _operator = Operator::start(&lab, "first");
    lab.await_object("secrets/varve-admin", "is renewed", |it| text(&it["data"]["tls.crt"]) != text(&certificate));
    wait_until("the replicas are due to restart", || template() != before);
    let config = fs::read(format!("{admin}/client.toml")).unwrap();
    fs::write(format!("{}/client.toml", lab.mount("varve-admin")), config).unwrap();
    assert!(is_admitted());
}
