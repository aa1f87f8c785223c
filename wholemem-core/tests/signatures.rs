//! The public signatures beside the recorded ones, in `released/signatures.txt`.
//!
//! A recorded line never goes. `WHOLEMEM_RECORD=1` adds the new ones, which makes them a promise.

use quote::ToTokens;
use std::collections::BTreeSet;
use std::path::Path;
use syn::{
    Attribute, Fields, FnArg, ImplItem, Item, ItemImpl, Signature, Type, UseTree, Visibility,
};

const RECORD: &str = "tests/released/signatures.txt";

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}

fn is_public(visibility: &Visibility, attributes: &[Attribute]) -> bool {
    matches!(visibility, Visibility::Public(_))
        && !attributes
            .iter()
            .any(|each| text(&each.meta) == "doc (hidden)")
}

fn items_under(folder: &Path) -> Vec<Item> {
    let mut items = Vec::new();
    for path in std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            items.extend(items_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            items.extend(items_of(&path));
        }
    }
    items
}

fn items_of(path: &Path) -> Vec<Item> {
    syn::parse_file(&std::fs::read_to_string(path).unwrap())
        .unwrap()
        .items
}

fn used_names(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => used_names(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(used_names).collect(),
        UseTree::Name(name) => vec![name.ident.to_string()],
        other => panic!("{} hides what is exported", text(other)),
    }
}

/// What a caller depends on: not the names of the parameters, nor how the source is laid out.
fn describe(signature: &Signature) -> String {
    let input = |input: &FnArg| match input {
        FnArg::Receiver(receiver) => text(&receiver.ty),
        FnArg::Typed(typed) => text(&typed.ty),
    };
    let inputs: Vec<String> = signature.inputs.iter().map(input).collect();
    let bounds = signature
        .generics
        .where_clause
        .iter()
        .flat_map(|clause| &clause.predicates);
    let bounds: String = bounds.map(|bound| format!("; {}", text(bound))).collect();
    let Signature {
        unsafety,
        ident,
        generics,
        output,
        ..
    } = signature;
    format!(
        "{} fn {ident}{}({}) {}{bounds}",
        text(unsafety),
        text(generics),
        inputs.join(", "),
        text(output)
    )
}

/// The derived traits, and whether the type may grow.
fn traits(name: &syn::Ident, attributes: &[Attribute]) -> Vec<String> {
    let derives = attributes
        .iter()
        .filter(|each| each.path().is_ident("derive"));
    let lists = derives.map(|each| text(&each.meta.require_list().unwrap().tokens));
    let last_segment = |path: &str| {
        format!(
            "{name}: derive {}",
            path.rsplit("::").next().unwrap().trim()
        )
    };
    lists
        .flat_map(|list| list.split(',').map(last_segment).collect::<Vec<_>>())
        .collect()
}

fn fields(name: &syn::Ident, fields: &Fields) -> Vec<String> {
    let public = fields
        .iter()
        .filter(|field| is_public(&field.vis, &field.attrs));
    public
        .map(|field| format!("{name}: field {}: {}", text(&field.ident), text(&field.ty)))
        .collect()
}

fn members(block: &ItemImpl, exported: &BTreeSet<String>) -> Vec<String> {
    let Type::Path(owner) = &*block.self_ty else {
        return Vec::new();
    };
    let name = owner.path.segments.last().unwrap().ident.to_string();
    if !exported.contains(&name) {
        return Vec::new();
    }
    if let Some((_, implemented, _)) = &block.trait_ {
        let implemented = text(implemented.segments.last().unwrap());
        return if implemented == "Drop" {
            Vec::new()
        } else {
            vec![format!("{name}: impl {implemented}")]
        };
    }
    let member = |item: &ImplItem| match item {
        ImplItem::Fn(it) if is_public(&it.vis, &it.attrs) => {
            Some(format!("{name}: {}", describe(&it.sig)))
        }
        ImplItem::Const(it) if is_public(&it.vis, &it.attrs) => {
            Some(format!("{name}: const {}: {}", it.ident, text(&it.ty)))
        }
        _ => None,
    };
    block.items.iter().filter_map(member).collect()
}

fn signatures() -> BTreeSet<String> {
    let mut exported = BTreeSet::new();
    for item in items_of("src/lib.rs".as_ref()) {
        match item {
            Item::Use(it) if is_public(&it.vis, &it.attrs) => exported.extend(used_names(&it.tree)),
            Item::Const(it) if is_public(&it.vis, &it.attrs) => {
                exported.extend([it.ident.to_string()])
            }
            _ => {}
        }
    }
    let mut items = items_under("src".as_ref());
    // What is re-exported from there.
    for file in ["error.rs", "topology.rs"] {
        items.extend(items_of(&Path::new("../wholemem-comm/src").join(file)));
    }
    let listed = |name: &syn::Ident, visibility| {
        is_public(visibility, &[]) && exported.contains(&name.to_string())
    };
    let mut lines: Vec<String> = exported
        .iter()
        .map(|name| format!("{name}: exported"))
        .collect();
    for item in &items {
        match item {
            Item::Fn(it) if listed(&it.sig.ident, &it.vis) => lines.push(describe(&it.sig)),
            Item::Impl(it) => lines.extend(members(it, &exported)),
            Item::Struct(it) if listed(&it.ident, &it.vis) => {
                lines
                    .extend([traits(&it.ident, &it.attrs), fields(&it.ident, &it.fields)].concat());
            }
            Item::Enum(it) if listed(&it.ident, &it.vis) => {
                lines.extend(traits(&it.ident, &it.attrs));
                let variant = |each: &syn::Variant| {
                    format!("{}: {}{}", it.ident, each.ident, text(&each.fields))
                };
                lines.extend(it.variants.iter().map(variant));
            }
            _ => {}
        }
    }
    let tidy = |line: &String| {
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        [
            (" <", "<"),
            ("< ", "<"),
            (" >", ">"),
            ("& ", "&"),
            (" ,", ","),
            (" :: ", "::"),
            (",>", ">"),
        ]
        .iter()
        .fold(line, |line, (from, to)| line.replace(from, to))
    };
    lines.iter().map(tidy).collect()
}

#[test]
fn every_recorded_signature_stands_and_every_other_is_recorded() {
    let found = signatures();
    let recorded: BTreeSet<String> = std::fs::read_to_string(RECORD)
        .unwrap()
        .lines()
        .map(String::from)
        .collect();
    let gone: Vec<_> = recorded.difference(&found).collect();
    assert!(
        gone.is_empty(),
        "released programs may use these: {gone:#?}"
    );
    if std::env::var_os("WHOLEMEM_RECORD").is_some() {
        return std::fs::write(
            RECORD,
            found
                .iter()
                .map(|line| format!("{line}\n"))
                .collect::<String>(),
        )
        .unwrap();
    }
    let new: Vec<_> = found.difference(&recorded).collect();
    assert!(
        new.is_empty(),
        "run with WHOLEMEM_RECORD=1 if these are to be public for good: {new:#?}"
    );
}
