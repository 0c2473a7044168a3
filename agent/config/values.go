package config

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	netutils "k8s.io/utils/net"

	"keelson/internal/gates"
)

// A value parses a flag's text into a setting. It is a pflag.Value.
type value struct {
	kind string
	// initial is the default that --help shows.
	initial string
	set     func(string) error
}

const boolKind = "bool"

func (v value) Set(text string) error { return v.set(text) }
func (v value) String() string        { return v.initial }
func (v value) Type() string          { return v.kind }

func scalar[T comparable](kind string, field *T, parse func(string) (T, error)) value {
	v := value{kind: kind, set: func(text string) (err error) {
		*field, err = parse(text)
		return err
	}}
	if zero := new(T); *field != *zero {
		v.initial = fmt.Sprint(*field)
	}
	return v
}

func text[T ~string](field *T) value {
	return scalar("string", field, func(s string) (T, error) { return T(s), nil })
}

func toggle(field *bool) value { return scalar(boolKind, field, strconv.ParseBool) }

// optionalToggle leaves its field nil unless the flag is given.
func optionalToggle(field **bool) value {
	return value{kind: boolKind, set: func(text string) error {
		on, err := strconv.ParseBool(text)
		*field = &on
		return err
	}}
}

func duration(field *metav1.Duration) value {
	return scalar("duration", &field.Duration, time.ParseDuration)
}

func number[T ~int32 | ~int64 | ~uint32](field *T) value { return scalar("int", field, parseNumber[T]) }

func parseNumber[T ~int32 | ~int64 | ~uint32](s string) (T, error) {
	n, err := strconv.ParseInt(s, 0, 64)
	if err != nil || int64(T(n)) != n {
		return 0, fmt.Errorf("%q is not a whole number in range", s)
	}
	return T(n), nil
}

func quantity(field *resource.QuantityValue) value { return value{kind: "quantity", set: field.Set} }

func cloudProvider(external *bool) value {
	return scalar("string", external, func(s string) (bool, error) {
		if s != "" && s != "external" {
			return false, errors.New(`want "external" or nothing`)
		}
		return s == "external", nil
	})
}

// parseLevel reads a verbosity, which unlike the other numbers is always decimal.
func parseLevel(s string) (logsapi.VerbosityLevel, error) {
	level, err := strconv.ParseUint(s, 10, 31)
	return logsapi.VerbosityLevel(level), err
}

// address parses an IP address, and reads leading zeros as decimal. An empty flag leaves the setting unchanged.
func address(field *string) value {
	return scalar("ip", field, func(s string) (string, error) {
		if ip := netutils.ParseIPSloppy(s); ip != nil {
			return ip.String(), nil
		}
		return cmp.Or(s, *field), nil // Validation reports a bad address.
	})
}

// collection parses a list into field. The flag's first use replaces what the
// files set, and later uses add to it.
func collection[T any](kind, separator string, field *T, add func(item string) error) value {
	used := false
	return value{kind: kind, set: func(text string) error {
		if !used {
			var empty T
			*field, used = empty, true
		}
		return eachItem(text, separator, add)
	}}
}

func eachItem(text, separator string, visit func(item string) error) error {
	for item := range strings.SplitSeq(text, separator) {
		if item = strings.TrimSpace(item); item != "" {
			if err := visit(item); err != nil {
				return err
			}
		}
	}
	return nil
}

// pair adapts visit to items of the form key, separator, value.
func pair(separator string, visit func(key, value string) error) func(item string) error {
	return func(item string) error {
		key, value, ok := strings.Cut(item, separator)
		if !ok {
			return fmt.Errorf("%q is not of the form key%svalue", item, separator)
		}
		return visit(strings.TrimSpace(key), strings.TrimSpace(value))
	}
}

func put[V any](m *map[string]V, key string, value V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = value
}

// list reads one line of CSV, so an item may be in quotes.
func list(field *[]string) value {
	return collection("a,b", "\n", field, func(line string) error {
		items, err := csv.NewReader(strings.NewReader(line)).Read()
		for _, item := range items {
			if item = strings.TrimSpace(item); item != "" {
				*field = append(*field, item)
			}
		}
		return err
	})
}

// nodeAddresses skips items that are not IP addresses, as stock does: a template may have left a placeholder.
func (l *loader) nodeAddresses(field *[]netip.Addr) value {
	return value{kind: "ip,ip", set: func(text string) error {
		*field = nil
		return eachItem(text, ",", func(item string) error {
			if ip, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(item)); ok {
				*field = append(*field, ip.Unmap())
			} else {
				l.warn("--node-ip: %q is not an IP address, and is ignored", item)
			}
			return nil
		})
	}}
}

// labels gives a key without "=" an empty value.
func labels(field *map[string]string) value {
	return collection("key=value,...", ",", field, func(item string) error {
		key, value, _ := strings.Cut(item, "=")
		put(field, strings.TrimSpace(key), strings.TrimSpace(value))
		return nil
	})
}

func pairs(field *map[string]string, separator string) value {
	return collection("key"+separator+"value,...", ",", field, pair(separator, func(key, value string) error {
		put(field, key, value)
		return nil
	}))
}

func headers(field *map[string][]string) value {
	return collection("name:value,...", ",", field, pair(":", func(name, value string) error {
		put(field, name, append((*field)[name], value))
		return nil
	}))
}

// featureGates merges with the gates from the files. The flags for other maps replace theirs.
func featureGates(field *map[string]bool) value {
	return value{kind: "gate=bool,...", set: func(text string) error { return gates.Parse(text, field) }}
}

func modules(field *logsapi.VModuleConfiguration) value {
	return collection("pattern=N,...", ",", field, pair("=", func(pattern, value string) error {
		level, err := parseLevel(value)
		*field = append(*field, logsapi.VModuleItem{FilePattern: pattern, Verbosity: level})
		return err
	}))
}

// taints keeps only the flag's last use, unlike the other lists. It skips an item that ends in "-", kubectl's syntax to
// remove a taint, since a new Node has none.
func taints(field *[]v1.Taint) value {
	return value{kind: "key=value:effect,...", set: func(text string) error {
		*field = nil
		return eachItem(text, ",", func(item string) error {
			if strings.HasSuffix(item, "-") {
				return nil
			}
			label, effect, ok := strings.Cut(item, ":")
			if !ok {
				return fmt.Errorf("%q is not of the form key=value:effect or key:effect", item)
			}
			key, value, _ := strings.Cut(label, "=")
			*field = append(*field, v1.Taint{Key: key, Value: value, Effect: v1.TaintEffect(effect)})
			return nil
		})
	}}
}

// numaMemory parses "0:memory=1Gi,hugepages-1Gi=2Gi;1:memory=2Gi". An empty flag leaves the setting as it is.
func numaMemory(field *[]kubeletv1beta1.MemoryReservation) value {
	v := collection("node:type=size,...;...", ";", field, pair(":", func(node, limits string) error {
		id, err := parseNumber[int32](node)
		if err != nil {
			return err
		}
		reserved := v1.ResourceList{}
		*field = append(*field, kubeletv1beta1.MemoryReservation{NumaNode: id, Limits: reserved})
		return eachItem(limits, ",", pair("=", func(name, size string) (err error) {
			reserved[v1.ResourceName(name)], err = resource.ParseQuantity(size)
			return err
		}))
	}))
	return value{kind: v.kind, set: func(text string) error {
		if text == "" {
			return nil
		}
		return v.set(text)
	}}
}
