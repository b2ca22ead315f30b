fn main() -> std::process::ExitCode {
    statestore::cli::main()
}
