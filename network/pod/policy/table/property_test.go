package table

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"keelson/internal/ipfamily"
	"keelson/internal/networkpolicy"
	"keelson/network/pod/policy/compiler"
	"keelson/network/proxy/dataplanetest"
)

// A history is a cluster that changes, with the test's node as one of its nodes.
type history struct {
	*node
	generator
	reading
	// pods holds the pod that has each host's addresses, if any.
	pods map[*dataplanetest.Host]*v1.Pod
}

func TestTheKernelAgreesWithAPlainReading(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	network := dataplanetest.NewNetwork(t)
	p := newProber(t, network)
	verdicts := map[bool]int{}
	histories, err := strconv.ParseUint(cmp.Or(os.Getenv("KEELSON_POLICY_HISTORIES"), "4"), 10, 32)
	must(t, err)
	for seed := range histories {
		h := &history{
			node: newNode(t, network), generator: generator{Rand: rand.New(rand.NewPCG(seed, 0))}, pods: map[*dataplanetest.Host]*v1.Pod{},
			reading: reading{map[string]*networkingv1.NetworkPolicy{}, map[string]labels.Set{"red": {}, "blue": {}}},
		}
		for _, host := range p.hosts {
			for _, family := range network.Families {
				h.addresses = append(h.addresses, host.IP(family))
			}
		}
		for name := range h.namespaces {
			h.compiler.SetNamespace(name, compiler.NewLabels(nil))
		}
		for step := range 20 {
			for range 1 + h.IntN(3) + 20*max(1-step, 0) {
				h.edit()
			}
			if h.IntN(8) == 0 {
				h.rewrite()
			}
			h.sync()
			if wrong := p.probe(h.expect(verdicts)); wrong != "" {
				objects, _ := yaml.Marshal([]any{h.namespaces, h.policies})
				t.Fatalf("seed %d, step %d: %s\n%s\n%s", seed, step, wrong, objects, dataplanetest.Run(t, "", "nft", "list", "ruleset"))
			}
		}
		h.rewrite()
	}
	if t.Logf("verdicts: %v", verdicts); min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/10 {
		t.Error("nearly all verdicts were the same")
	}
}

// rewrite checks that the changes so far have left just the chains and sets that a new table has.
func (h *history) rewrite() {
	names := func() []string {
		chains, err := id().Chains(h.t.Context())
		must(h.t, err)
		sets, err := id().Sets(h.t.Context())
		must(h.t, err)
		return slices.Sorted(slices.Values(append(chains, sets...)))
	}
	h.sync()
	before := names()
	h.table.Close()
	if h.sync(); !slices.Equal(before, names()) {
		h.t.Fatalf("changes left\n%v\nand a rewrite\n%v", before, names())
	}
}

func (h *history) edit() {
	switch n := h.IntN(10); {
	case n < 3:
		policy := h.policy()
		h.policies[policy.Namespace+policy.Name] = policy
		// The product has types of its own, and gets them as the API server's JSON.
		var received networkpolicy.Policy
		data, err := json.Marshal(policy)
		must(h.t, errors.Join(err, strictjson.UnmarshalCaseSensitivePreserveInts(data, &received)))
		h.compiler.SetPolicy(policy.Namespace, policy.Name, compiler.NewPolicy(&received))
	case n < 5:
		policy := h.policy()
		delete(h.policies, policy.Namespace+policy.Name)
		h.compiler.SetPolicy(policy.Namespace, policy.Name, nil)
	case n < 6:
		name := h.namespace()
		h.namespaces[name] = h.labels()
		h.compiler.SetNamespace(name, compiler.NewLabels(h.namespaces[name]))
	default:
		host, pod := pick(h.generator, h.Client, h.A, h.B, h.Remote, h.Outside2), h.pod()
		if h.IntN(8) == 0 {
			pod = nil
		}
		if before := h.pods[host]; before != nil && (pod == nil || pod.Namespace != before.Namespace) {
			h.setPod(host, before.Namespace, nil)
		}
		if h.pods[host] = pod; pod != nil {
			h.setPod(host, pod.Namespace, pod)
		}
	}
}

// expect returns every packet that can be sent, with whether it must arrive. It also holds Decide to the reading.
func (h *history) expect(verdicts map[bool]int) map[packet]bool {
	hosts := []*dataplanetest.Host{h.Node, h.Client, h.A, h.B, h.Remote, h.Outside, h.Outside2}
	outside := hosts[5:]
	expected := map[packet]bool{}
	for _, from := range hosts {
		for _, to := range hosts {
			if from == to || slices.Contains(outside, from) && slices.Contains(outside, to) {
				continue
			}
			closed := h.isLocal(from) && h.pods[from] == nil || h.isLocal(to) && h.pods[to] == nil
			for _, family := range h.Families {
				for _, protocol := range protocols {
					for _, port := range ports {
						p := packet{from, to, family, protocol, port}
						out, in := h.judge(p, compiler.Egress), h.judge(p, compiler.Ingress)
						// Each node enforces the policies of its own pods.
						expected[p] = from == h.Node || !closed && (out || !h.isLocal(from)) && (in || !h.isLocal(to))
						if !closed && from != h.Node && (h.isLocal(from) || h.isLocal(to)) {
							verdicts[expected[p]]++
						}
					}
				}
			}
		}
	}
	return expected
}

func (h *history) judge(p packet, direction compiler.Direction) bool {
	from, to := end{h.pods[p.from], p.from.IP(p.family)}, end{h.pods[p.to], p.to.IP(p.family)}
	kind, own := networkingv1.PolicyTypeIngress, to.pod
	if direction == compiler.Egress {
		kind, own = networkingv1.PolicyTypeEgress, from.pod
	}
	if own == nil {
		return true
	}
	convert := func(e end) compiler.End {
		if e.pod == nil {
			return compiler.End{Address: e.address}
		}
		return compiler.End{Pod: compiler.NewPod(e.pod, nil), Namespace: h.compiler.Namespace(e.pod.Namespace), Address: e.address}
	}
	protocol, _ := compiler.ParseProtocol(p.protocol)
	connection := compiler.Connection{From: convert(from), To: convert(to), Protocol: protocol, Port: uint16(p.port)}
	allowed := h.allows(kind, from, to, p.protocol, p.port)
	if compiler.Decide(h.compiler.Policies(own.Namespace), direction, connection).Allowed() != allowed {
		h.t.Fatalf("for the %s of %s, Decide does not say %t", direction, p, allowed)
	}
	return allowed
}

type packet struct {
	from, to *dataplanetest.Host
	family   ipfamily.Family
	protocol v1.Protocol
	port     int32
}

func (p packet) String() string {
	return fmt.Sprintf("%s to %s port %d/%s", p.from.IP(p.family), p.to.IP(p.family), p.port, p.protocol)
}

// A prober sends and receives on raw sockets, so it needs no SCTP in the kernel. Its packets have ports and no
// valid checksum: nothing answers them, and none leaves a conntrack entry for the next.
type prober struct {
	t     *testing.T
	hosts []*dataplanetest.Host
	// sockets are by a packet's source, family and protocol.
	sockets map[packet]net.PacketConn
	// sent holds every packet so far. Each carries its index, which its receiver passes to arrivals.
	sent     []packet
	arrivals chan uint32
}

const (
	probeSize  = 32
	probeMagic = "probe"
)

func newProber(t *testing.T, n *dataplanetest.Network) *prober {
	p := &prober{
		t: t, hosts: []*dataplanetest.Host{n.Node, n.Client, n.A, n.B, n.Remote, n.Outside, n.Outside2},
		sockets: map[packet]net.PacketConn{}, arrivals: make(chan uint32, 10_000),
	}
	for _, host := range p.hosts {
		for _, family := range n.Families {
			for i, protocol := range protocols {
				var socket net.PacketConn
				var err error
				host.Do(func() {
					socket, err = net.ListenPacket(fmt.Sprint("ip:", []int{6, 17, 132}[i]), host.IP(family).String())
				})
				must(t, err)
				t.Cleanup(func() { _ = socket.Close() })
				p.sockets[packet{from: host, family: family, protocol: protocol}] = socket
				go p.receive(socket)
			}
		}
	}
	return p
}

func (p *prober) receive(socket net.PacketConn) {
	for buffer := make([]byte, 1500); ; {
		n, _, err := socket.ReadFrom(buffer)
		if err != nil {
			return
		} else if n == probeSize && string(buffer[24:24+len(probeMagic)]) == probeMagic {
			p.arrivals <- binary.BigEndian.Uint32(buffer[20:])
		}
	}
}

// probe returns what went wrong, or "". It waits until each packet has arrived or has been counted as dropped.
func (p *prober) probe(expected map[packet]bool) string {
	total := func() (sum uint64) {
		for _, count := range Dropped(p.t.Context()) {
			sum += count
		}
		return sum
	}
	drops, awaited := total(), map[uint32]bool{}
	for packet, arrives := range expected {
		index, data := uint32(len(p.sent)), make([]byte, probeSize)
		if p.sent = append(p.sent, packet); arrives {
			awaited[index] = true
		} else {
			drops++
		}
		binary.BigEndian.PutUint16(data, 999)
		binary.BigEndian.PutUint16(data[2:], uint16(packet.port))
		binary.BigEndian.PutUint32(data[20:], index)
		copy(data[24:], probeMagic)
		to := &net.IPAddr{IP: packet.to.IP(packet.family).AsSlice()}
		packet.to, packet.port = nil, 0
		_, err := p.sockets[packet].WriteTo(data, to)
		must(p.t, err)
	}
	for timeout := time.After(dataplanetest.Timeout); len(awaited) > 0 || total() < drops || len(p.arrivals) > 0; {
		select {
		case index := <-p.arrivals:
			if !awaited[index] {
				return fmt.Sprintf("%s arrived", p.sent[index])
			}
			delete(awaited, index)
		case <-time.After(10 * time.Millisecond):
		case <-timeout:
			for index := range awaited {
				return fmt.Sprintf("%s and %d more did not arrive", p.sent[index], len(awaited)-1)
			}
			return fmt.Sprintf("%d drops were not counted", drops-total())
		}
	}
	return ""
}
