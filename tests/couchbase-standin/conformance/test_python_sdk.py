"""Couchbase's Python SDK, a C++ client, against the binary in COUCHBASE_STANDIN."""

import json
import os
import subprocess
import tempfile
import unittest
from datetime import timedelta
from pathlib import Path

from couchbase import exceptions, subdocument
from couchbase.auth import CertificateAuthenticator, PasswordAuthenticator
from couchbase.cluster import Cluster
from couchbase.n1ql import QueryScanConsistency, QueryStatus
from couchbase.options import ClusterOptions, QueryOptions, SignedInt64

STATEMENTS = Path(__file__).with_name("statements.sqlpp").read_text().splitlines()
PAGE = next(line for line in STATEMENTS if line.startswith("SELECT RAW [META(d).id, TOSTRING"))
PARAMETERS = {"low": "", "high": "~"}


class PythonSdk(unittest.TestCase):
    def setUp(self):
        self.tls = Path(self.enterContext(tempfile.TemporaryDirectory()))
        command = [os.environ["COUCHBASE_STANDIN"], "--bucket", "shop"]
        command += ["--index", "primary", "--tls", self.tls]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = self.enterContext(subprocess.Popen(command, **pipes))
        self.ready = json.loads(server.stdout.readline())

    def connect(self, authenticator=None, url="connection_string"):
        authenticator = authenticator or self.build_password_authenticator()
        options = ClusterOptions(authenticator, bootstrap_timeout=timedelta(seconds=3))
        cluster = Cluster(self.ready[url], options)
        self.addCleanup(cluster.close)
        return cluster

    def build_password_authenticator(self, **tls):
        return PasswordAuthenticator(
            self.ready["username"], self.ready["password"], **tls
        )

    def open_collection(self):
        return self.connect().bucket("shop").default_collection()

    def assert_reads_back(self, cluster):
        collection = cluster.bucket("shop").default_collection()
        documents = {f"k{n:04}": {"at": {"utc": n}} for n in range(1000)}
        self.assertTrue(collection.upsert_multi(documents).all_ok)
        found = collection.get_multi(list(documents)).results
        self.assertEqual({key: found[key].value for key in found}, documents)

        options = QueryOptions(
            named_parameters=PARAMETERS,
            scan_consistency=QueryScanConsistency.REQUEST_PLUS,
        )
        result = cluster.query(PAGE, options)
        rows = [[key, str(found[key].cas), 0, n] for n, key in enumerate(documents)]
        self.assertEqual(list(result.rows()), rows)
        self.assertEqual(result.metadata().status(), QueryStatus.SUCCESS)

    def test_scram(self):
        cluster = self.connect()
        cluster.wait_until_ready(timedelta(seconds=10))
        self.assert_reads_back(cluster)

    def test_tls_with_a_password(self):
        ca_path = str(self.tls / "ca.pem")
        authenticator = self.build_password_authenticator(cert_path=ca_path)
        cluster = self.connect(authenticator, "tls_connection_string")
        self.assert_reads_back(cluster)

    def test_tls_with_a_client_certificate(self):
        authenticator = CertificateAuthenticator(
            cert_path=str(self.tls / "client.pem"),
            key_path=str(self.tls / "client.key"),
            trust_store_path=str(self.tls / "ca.pem"),
        )
        cluster = self.connect(authenticator, "tls_connection_string")
        self.assert_reads_back(cluster)

    def test_a_wrong_password_is_rejected(self):
        with self.assertRaises(exceptions.AuthenticationException):
            self.connect(PasswordAuthenticator(self.ready["username"], "wrong"))

    def test_writes_honour_the_cas_and_leave_a_tombstone(self):
        collection = self.open_collection()
        cas = collection.insert("a", {}).cas
        self.assertEqual(collection.exists("a").cas, cas)
        with self.assertRaises(exceptions.CasMismatchException):
            collection.replace("a", {}, cas=cas - 1)
        collection.remove("a", cas=cas)
        self.assertFalse(collection.exists("a").exists)
        with self.assertRaises(exceptions.DocumentNotFoundException):
            collection.get("a")

    def test_a_lock_hides_the_cas(self):
        collection = self.open_collection()
        cas = collection.insert("a", {}).cas
        locked = collection.get_and_lock("a", timedelta(seconds=10))
        self.assertEqual(collection.get("a").cas, 2**64 - 1)
        collection.unlock("a", locked.cas)
        self.assertEqual(collection.get("a").cas, cas)

    def test_the_virtual_attribute_agrees_with_a_get(self):
        collection = self.open_collection()
        cas = collection.insert("a", {}).cas
        found = collection.lookup_in("a", [subdocument.get("$document", xattr=True)])
        attributes = found.content_as[dict](0)
        self.assertEqual((found.cas, int(attributes["CAS"], 16)), (cas, cas))
        self.assertEqual(attributes["flags"], collection.get("a").flags)

    def test_a_counter_increments(self):
        binary = self.open_collection().binary()
        counts = [binary.increment("n", initial=SignedInt64(7)) for _ in range(2)]
        self.assertEqual([count.content for count in counts], [7, 8])

    def test_every_listed_statement_succeeds(self):
        cluster = self.connect()
        for statement in STATEMENTS:
            with self.subTest(statement):
                result = cluster.query(statement, named_parameters=PARAMETERS)
                result.execute()
                self.assertEqual(result.metadata().status(), QueryStatus.SUCCESS)

    def test_query_errors_are_recognised(self):
        cluster = self.connect()
        for keyspace, error in [
            ("shop WHERE", exceptions.ParsingFailedException),
            ("shop._default.nope", exceptions.KeyspaceNotFoundException),
            ("shop.nope.nope", exceptions.ScopeNotFoundException),
        ]:
            with self.subTest(keyspace), self.assertRaises(error):
                cluster.query(f"SELECT RAW COUNT(*) FROM {keyspace}").execute()


if __name__ == "__main__":
    unittest.main()
