//! The rules of the source's structure, which `docs/architecture.md` explains.

use std::path::{Path, PathBuf};

/// Each may use only those before it.
const LAYERS: [&str; 10] = [
    "base", "memory", "backend", "group", "exchange", "storage", "table", "train", "graph", "io",
];
/// What the crate's root takes from `wholemem-comm`, and any layer may use.
const FROM_COMM: [&str; 3] = ["Error", "ErrorKind", "Result"];

struct Source {
    path: PathBuf,
    /// Without its comments.
    code: String,
}

fn sources_under(folder: &Path) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            sources.extend(sources_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.lines().filter(|line| !line.trim().starts_with("//"));
            let code = lines.collect::<Vec<_>>().join("\n");
            sources.push(Source { path, code });
        }
    }
    sources
}

fn first_word(text: &str) -> &str {
    let mut words = text
        .trim()
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    words.next().unwrap()
}

/// The names that `code` takes from the crate's root.
fn names_from_root(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{') {
            Some(list) => names.extend(list.split(';').next().unwrap().split(',').map(first_word)),
            None => names.push(first_word(path)),
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn names_from_the_root_are_found_in_paths_and_lists() {
    let code = "use crate::{Error, Table,}; fn f() { crate::io::load(); }";
    assert_eq!(names_from_root(code), ["Error", "Table", "io"]);
}

#[test]
fn every_module_is_a_layer() {
    for entry in std::fs::read_dir("src").unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(
            name == "lib.rs" || LAYERS.contains(&&*name),
            "{name} is in no layer"
        );
    }
}

#[test]
fn a_layer_uses_only_those_before_it() {
    for (index, layer) in LAYERS.iter().enumerate() {
        let folder = Path::new("src").join(layer);
        for Source { path, code } in sources_under(&folder) {
            for name in names_from_root(&code) {
                let allowed = LAYERS[..=index].contains(&name) || FROM_COMM.contains(&name);
                assert!(allowed, "{} uses crate::{name}", path.display());
            }
            let before_tests = code.split("#[cfg(test)]").next().unwrap();
            let way_out = match path == folder.join("mod.rs") {
                true => "super::",
                false => "super::super::",
            };
            assert!(
                !before_tests.contains(way_out),
                "{} uses {way_out}",
                path.display()
            );
        }
    }
}

#[test]
fn only_the_entry_begins_or_refuses_a_call() {
    let files_with = |words: &[&str]| {
        let mut sources = sources_under("src".as_ref());
        sources.retain(|source| words.iter().any(|word| source.code.contains(word)));
        let mut paths: Vec<PathBuf> = sources.into_iter().map(|source| source.path).collect();
        paths.sort();
        paths
    };
    assert_eq!(
        files_with(&["refuse("]),
        [Path::new("src/group/collective.rs")]
    );
    for path in files_with(&["comm.begin(", "comm().begin(", "call.finish("]) {
        assert!(
            path.starts_with("src/group"),
            "{} makes a call by itself",
            path.display()
        );
    }
}
