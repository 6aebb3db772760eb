fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=varve");
    let descriptors =
        protox::compile(["varve/v1/admin.proto", "varve/v1/node.proto", "varve/v1/replica.proto"], ["."])?;
    tonic_prost_build::configure().skip_debug([".varve.v1.Secret"]).compile_fds(descriptors)?;
    Ok(())
}
