//! The .proto files may gain messages, fields, values and calls. Nothing in them may go or change, not even a name,
//! since programs are compiled against those.

use std::{collections::BTreeSet, fs, path::Path};

use protox::prost_reflect::Kind;
use tempfile::TempDir;

use super::{PROTOS, assert_no_break, files_in};

/// `folder` is the one that imports begin with.
fn facts(folder: &Path) -> BTreeSet<String> {
    let mut compiler = protox::Compiler::new([folder.parent().unwrap()]).unwrap();
    let (pool, mut facts) =
        (compiler.open_files(files_in(folder, ".proto")).unwrap().descriptor_pool(), BTreeSet::new());
    for message in pool.all_messages() {
        facts.insert(format!("message {}", message.full_name()));
        facts.extend(message.fields().map(|field| {
            let kind = match field.kind() {
                Kind::Message(message) => message.full_name().into(),
                Kind::Enum(values) => values.full_name().into(),
                scalar => format!("{scalar:?}"),
            };
            let oneof = field.containing_oneof().map(|it| format!(" in {}", it.name())).unwrap_or_default();
            format!("{:?} {kind} {} = {}{oneof}", field.cardinality(), field.full_name(), field.number())
        }));
    }
    for values in pool.all_enums() {
        facts.extend(
            values.values().map(|value| format!("{}.{} = {}", values.full_name(), value.name(), value.number())),
        );
    }
    for service in pool.services() {
        facts.extend(service.methods().map(|method| {
            let [from, to] =
                [(method.is_client_streaming(), method.input()), (method.is_server_streaming(), method.output())].map(
                    |(is_stream, message)| format!("{}{}", if is_stream { "stream " } else { "" }, message.full_name()),
                );
            format!("rpc {}({from}) returns ({to})", method.full_name())
        }));
    }
    facts
}

fn breaks(old: &Path, new: &Path) -> Vec<String> {
    facts(old).difference(&facts(new)).map(|fact| format!("gone or changed: {fact}")).collect()
}

#[test]
fn the_grpc_api_only_grows() {
    assert_no_break(PROTOS, breaks);
}

#[test]
fn each_kind_of_break_is_noticed() {
    const OLD: &str = "syntax = 'proto3'; package p; enum E { A = 0; B = 1; } \
        message M { uint32 x = 1; optional E y = 2; } service S { rpc Get(M) returns (M); }";
    let is_break = |from, to| {
        let dir = TempDir::new().unwrap();
        let [old, new] = [("old", OLD.into()), ("new", OLD.replace(from, to))].map(|(name, text): (_, String)| {
            fs::create_dir(dir.path().join(name)).unwrap();
            fs::write(dir.path().join(name).join("p.proto"), text).unwrap();
            dir.path().join(name)
        });
        !breaks(&old, &new).is_empty()
    };
    for (from, to) in [
        ("uint32 x = 1;", ""),
        ("x = 1", "x = 3"),
        ("x = 1", "z = 1"),
        ("uint32", "uint64"),
        ("uint32", "repeated uint32"),
        ("optional", ""),
        ("B = 1", "B = 2"),
        ("Get", "Fetch"),
        ("returns (M", "returns (stream M"),
    ] {
        assert!(is_break(from, to), "{from} -> {to}");
    }
    assert!(!is_break("x = 1;", "x = 1; string z = 3;") && !is_break("B = 1;", "B = 1; C = 2;"));
}
