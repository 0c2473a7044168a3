package why

import (
	"strings"
	"testing"
)

func TestConnections(t *testing.T) {
	for flags, want := range map[[2]string]string{
		{"db", "5432"}:         "/why/pods/shop/web/to/shop/db/TCP/5432",
		{"dns/core", "53/udp"}: "/why/pods/shop/web/to/dns/core/UDP/53",
		{"fd00::1", "http"}:    "/why/pods/shop/web/to-address/fd00::1/TCP/http",
		{"db", ""}:             "go together",
		{"", "80"}:             "go together",
		{"db", "0"}:            "--port",
		{"db", "65536"}:        "--port",
		{"db", "80/icmp"}:      "want TCP, UDP or SCTP",
		{"a/b/c", "80"}:        "--to",
		{"/db", "80"}:          "--to",
	} {
		got, err := withConnection(target{resource: "pods", namespace: "shop", name: "web"}, flags[0], flags[1])
		if err == nil && got.path() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %q, %v; want %q", flags, got.path(), err, want)
		}
	}
}
