fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["csi.proto", "registration.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_client(false).compile_fds(descriptors)?)
}
