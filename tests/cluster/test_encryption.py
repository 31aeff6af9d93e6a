import pathlib

import trustme
from backends.watching import Program

HERE = pathlib.Path(__file__).parent


def test_links_between_nodes_use_tls_when_ray_does(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    files = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": certificate.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": certificate.private_key_pem,
        "foreign": trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    variables = {name: str(tmp_path / name) for name in files if name.startswith("RAY")}
    variables.update(RAY_USE_TLS="1", PYTHONPATH=str(HERE.parent))

    # Ray reads these settings once in a process.
    with Program(HERE / "encrypted.py", tmp_path, tmp_path / "foreign", **variables) as program:
        program.expect("started")
        program.expect("links are encrypted")
        program.expect("only Ray's certificates are accepted")
        program.finish()
