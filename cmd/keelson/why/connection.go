package why

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// withConnection turns a pod's target into that of a connection from the pod. to is POD, NAMESPACE/POD or an IP
// address, and port is PORT or PORT/PROTOCOL.
func withConnection(t target, to, port string) (target, error) {
	if t.resource != "pods" || t.name == "" || to == "" || port == "" {
		return target{}, errors.New("--to and --port go together, as in `why POD --to OTHER --port 80`")
	}
	port, protocol, given := strings.Cut(port, "/")
	if protocol = strings.ToUpper(protocol); !given {
		protocol = "TCP"
	} else if !slices.Contains([]string{"TCP", "UDP", "SCTP"}, protocol) {
		return target{}, fmt.Errorf("--port: got the protocol %q, want TCP, UDP or SCTP", protocol)
	}
	if number, err := strconv.ParseUint(port, 10, 16); (err != nil || number == 0) && len(validation.IsValidPortName(port)) > 0 {
		return target{}, fmt.Errorf("--port: got %q, want a number from 1 to 65535, or a port's name", port)
	}
	if address, err := netip.ParseAddr(to); err == nil {
		t.connection = fmt.Sprintf("/to-address/%s/%s/%s", address.WithZone(""), protocol, port)
		return t, nil
	}
	namespace, name, qualified := strings.Cut(to, "/")
	if !qualified {
		namespace, name = t.namespace, to
	}
	if _, err := checkNames(target{namespace: namespace, name: name}); err != nil || namespace == "" || name == "" {
		return target{}, fmt.Errorf("--to: got %q, want POD, NAMESPACE/POD or an IP address", to)
	}
	t.connection = fmt.Sprintf("/to/%s/%s/%s/%s", namespace, name, protocol, port)
	return t, nil
}
