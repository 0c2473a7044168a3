package topology

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"
)

// A Machine is the topology of the online CPUs and the NUMA nodes. Both lists are sorted by ID.
type Machine struct {
	CPUs  []CPU
	Nodes []Node
}

// A CPU is one hardware thread. Its core and its last-level cache are identified by their lowest CPU ID.
type CPU struct {
	ID, Core, Cache, Socket, Node int
}

// A Node is a NUMA node.
type Node struct {
	ID int
	// Memory is in bytes, and includes the huge pages.
	Memory uint64
	// HugePages maps a page size in bytes to the number of pages.
	HugePages map[uint64]uint64
	// Distances has the cost of reaching each of the machine's Nodes, in their order.
	Distances []int
}

// Mask returns all of the machine's NUMA nodes.
func (m *Machine) Mask() Mask {
	var all Mask
	for _, node := range m.Nodes {
		all |= MaskOf(node.ID)
	}
	return all
}

// Read discovers the topology from sys, which is os.DirFS("/sys") on a real node.
func Read(sys fs.FS) (*Machine, error) {
	r := sysfsReader{sys: sys}
	m := &Machine{}
	nodeOf := map[int]int{}
	for _, id := range r.numbered("devices/system/node/node", "") {
		if id >= MaxNodes {
			return nil, fmt.Errorf("the machine has NUMA node %d, and the highest that is supported is %d", id, MaxNodes-1)
		}
		dir := fmt.Sprint("devices/system/node/node", id)
		m.Nodes = append(m.Nodes, r.node(id, dir))
		for _, cpu := range r.cpus(dir + "/cpulist").List() {
			nodeOf[cpu] = id
		}
	}
	if len(m.Nodes) == 0 { // a kernel without NUMA
		m.Nodes = []Node{{Distances: []int{10}}}
	}
	for _, id := range r.cpus("devices/system/cpu/online").List() {
		m.CPUs = append(m.CPUs, r.cpu(id, nodeOf[id]))
	}
	if r.err != nil {
		return nil, fmt.Errorf("read the machine's topology from sysfs: %w", r.err)
	}
	return m, nil
}

// A sysfsReader keeps its first error, so that callers need not check each read.
type sysfsReader struct {
	sys fs.FS
	err error
}

func (r *sysfsReader) cpu(id, node int) CPU {
	dir := fmt.Sprint("devices/system/cpu/cpu", id)
	lowest := func(file string) int { return slices.Min(append(r.cpus(file).List(), id)) }
	c := CPU{ID: id, Node: node, Core: lowest(dir + "/topology/thread_siblings_list"), Socket: r.number(dir + "/topology/physical_package_id")}
	// Without a third-level cache, the socket stands in for it.
	c.Cache = -1 - max(c.Socket, 0)
	shared := dir + "/cache/index3/shared_cpu_list"
	if _, err := fs.Stat(r.sys, shared); !errors.Is(err, fs.ErrNotExist) {
		c.Cache = lowest(shared)
	}
	return c
}

func (r *sysfsReader) node(id int, dir string) Node {
	n := Node{ID: id, HugePages: map[uint64]uint64{}}
	_, total, _ := strings.Cut(r.text(dir+"/meminfo"), "MemTotal:")
	kilobytes, _, _ := strings.Cut(total, "kB")
	n.Memory = uint64(r.parse(dir+"/meminfo", strings.TrimSpace(kilobytes))) << 10
	for word := range strings.FieldsSeq(r.text(dir + "/distance")) {
		n.Distances = append(n.Distances, r.parse(dir+"/distance", word))
	}
	for _, size := range r.numbered(dir+"/hugepages/hugepages-", "kB") {
		n.HugePages[uint64(size)<<10] = uint64(r.number(fmt.Sprintf("%s/hugepages/hugepages-%dkB/nr_hugepages", dir, size)))
	}
	return n
}

// numbered returns, sorted, each n for which the path prefix + n + suffix exists.
func (r *sysfsReader) numbered(prefix, suffix string) []int {
	entries, err := fs.ReadDir(r.sys, path.Dir(prefix))
	if !errors.Is(err, fs.ErrNotExist) {
		r.keepError(path.Dir(prefix), err)
	}
	var numbers []int
	for _, entry := range entries {
		if n, err := strconv.Atoi(strings.TrimSuffix(strings.TrimPrefix(entry.Name(), path.Base(prefix)), suffix)); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

func (r *sysfsReader) text(file string) string {
	data, err := fs.ReadFile(r.sys, file)
	r.keepError(file, err)
	return strings.TrimSpace(string(data))
}

func (r *sysfsReader) cpus(file string) cpuset.CPUSet {
	set, err := cpuset.Parse(r.text(file))
	r.keepError(file, err)
	return set
}

func (r *sysfsReader) number(file string) int { return r.parse(file, r.text(file)) }

func (r *sysfsReader) parse(file, word string) int {
	n, err := strconv.Atoi(word)
	r.keepError(file, err)
	return n
}

func (r *sysfsReader) keepError(file string, err error) {
	if r.err == nil && err != nil {
		r.err = fmt.Errorf("%s: %w", file, err)
	}
}

// OnlineNodes returns the machine's NUMA nodes. A kernel built without NUMA lists none, and has one.
func OnlineNodes() Mask {
	text, _ := os.ReadFile("/sys/devices/system/node/online")
	nodes, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return cmp.Or(MaskOf(nodes.List()...), MaskOf(0))
}
