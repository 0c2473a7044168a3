package config

import (
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	set "k8s.io/apimachinery/pkg/util/sets"
	proxyv1alpha1 "k8s.io/kube-proxy/config/v1alpha1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	proxyconfig "keelson/network/proxy/config"
)

// listed returns the code spans of the manual's section on one half: those of
// its table of topics, and those of each subsection by its title.
func listed(t *testing.T, half string) (honoured set.Set[string], under map[string]set.Set[string]) {
	t.Helper()
	page, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	spans := func(text string) set.Set[string] {
		all := set.New[string]()
		for _, match := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(text, -1) {
			all.Insert(match[1])
		}
		return all
	}
	_, section, _ := strings.Cut(string(page), "\n## Settings of the "+half+" half\n")
	section, _, _ = strings.Cut(section, "\n## ")
	parts := strings.Split(section, "\n### ")
	under = map[string]set.Set[string]{}
	for _, part := range parts[1:] {
		title, text, _ := strings.Cut(part, "\n")
		under[title] = spans(text)
	}
	_, table, _ := strings.Cut(parts[0], "\n|")
	return spans(table), under
}

// leaves maps the dotted path of each setting in a struct to the name of its Go field.
func leaves(of reflect.Type, prefix string) map[string]string {
	all := map[string]string{}
	for field := range of.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		inner := field.Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		switch {
		case field.Name == "TypeMeta":
		case inner.Kind() != reflect.Struct || reflect.PointerTo(inner).Implements(reflect.TypeFor[json.Unmarshaler]()):
			all[prefix+name] = field.Name
		case name == "":
			maps.Copy(all, leaves(inner, prefix))
		default:
			maps.Copy(all, leaves(inner, prefix+name+"."))
		}
	}
	return all
}

// Each field must be either honoured or said not to be, and each flag goes with its field.
func TestTheManualNamesEverySetting(t *testing.T) {
	for _, half := range []struct {
		name, usage string
		file        reflect.Type
	}{
		{"kubelet", FlagUsage(), reflect.TypeFor[kubeletv1beta1.KubeletConfiguration]()},
		{"proxy", proxyconfig.Usage(), reflect.TypeFor[proxyv1alpha1.KubeProxyConfiguration]()},
	} {
		honoured, under := listed(t, half.name)
		others := under["Not honoured"].Union(under["Without effect"]).UnsortedList()
		excused := func(field string) bool {
			return slices.ContainsFunc(others, func(pattern string) bool {
				matches, _ := filepath.Match(pattern, field) // a span that is no pattern names no field
				return matches
			})
		}
		want := set.KeySet(leaves(half.file, ""))
		for _, flag := range regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)(.*)`).FindAllStringSubmatch(half.usage, -1) {
			name, help := flag[1], flag[2]
			_, field, _ := strings.Cut(help, "  sets ")
			field, _, _ = strings.Cut(field, " ")
			if !excused(field) && !strings.Contains(help, ignored) && !strings.Contains(help, "has no effect") {
				want.Insert(name)
			}
		}
		maps.DeleteFunc(want, func(name string, _ set.Empty) bool { return excused(name) })
		if missing := want.Difference(honoured); len(missing) > 0 {
			t.Errorf("the %s half: docs/configuration.md does not name %v", half.name, set.List(missing))
		}
		if extra := honoured.Difference(want); len(extra) > 0 {
			t.Errorf("the %s half: docs/configuration.md lists %v, which do not exist or are not honoured", half.name, set.List(extra))
		}
	}
}

func TestWhatTheManualCallsNotHonouredIsSo(t *testing.T) {
	_, under := listed(t, "kubelet")
	fields := leaves(reflect.TypeFor[kubeletv1beta1.KubeletConfiguration](), "")
	want := set.New("featureGates")
	for _, g := range unsupportedSettings(Default()) {
		if fields[g.field] != "" {
			want.Insert(g.field)
		}
	}
	if got := under["Not honoured"].Intersection(set.KeySet(fields)); !got.Equal(want) {
		t.Errorf("the manual and unsupportedSettings differ on %v", set.List(got.SymmetricDifference(want)))
	}

	for _, dir := range []string{"../../agent", "../../cmd"} {
		err := filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || filepath.Dir(path) == "../../agent/config" {
				return err
			}
			code, err := os.ReadFile(path)
			for name := range under["Without effect"] {
				if fields[name] != "" && strings.Contains(string(code), "."+fields[name]) {
					t.Errorf("%s reads %s, which the manual says has no effect", path, name)
				}
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}
