//! The `strew` command: it composes the other crates, and prints.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
