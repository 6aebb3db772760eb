fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = ["csi.proto", "addons/identity.proto", "addons/replication.proto"];
    files.iter().for_each(|file| println!("cargo:rerun-if-changed={file}"));
    tonic_prost_build::configure().compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
