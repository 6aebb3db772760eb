fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=varve");
    let descriptors = protox::compile(
        [
            "varve/v1/admin.proto",
            "varve/v1/node.proto",
            "varve/v1/partner.proto",
            "varve/v1/replica.proto",
            "varve/pools/v1/pools.proto",
        ],
        ["."],
    )?;
    tonic_prost_build::configure()
        .btree_map(".varve.v1.Volume.labels")
        .btree_map(".varve.v1.Backup.labels")
        .btree_map(".varve.pools")
        .skip_debug([".varve.v1.Secret"])
        .compile_fds(descriptors)?;
    Ok(())
}
