fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=csi.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["csi.proto"], ["."])?)?;
    Ok(())
}
