fn main() -> std::process::ExitCode {
    strew::main_with_ui(drop)
}
