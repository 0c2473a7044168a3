package why

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"keelson/internal/diagnosis"
	"keelson/internal/kube"
	"keelson/internal/podspec"
)

// A source fetches reports: from the daemon on this machine, or from any in a cluster.
type source interface {
	// nodes returns the nodes to query for a target.
	nodes(ctx context.Context, t target) ([]string, error)
	get(ctx context.Context, node, path string) ([]byte, error)
	// namespace returns the default namespace.
	namespace() string
}

// fetchReports queries the target's nodes. Unless the target is a list, it returns at least one report or an error.
func fetchReports(ctx context.Context, from source, t target) ([]diagnosis.Report, error) {
	nodes, err := from.nodes(ctx, t)
	if err != nil {
		return nil, errors.New(printable(err.Error()))
	}
	// A node that hangs must not use up the time of the others.
	replies, failures := make([][]diagnosis.Report, len(nodes)), make([]error, len(nodes))
	var group errgroup.Group
	group.SetLimit(maxConcurrentNodes)
	for i, node := range nodes {
		group.Go(func() error {
			body, err := from.get(ctx, node, t.path())
			if err == nil {
				err = json.Unmarshal(body, &replies[i])
			}
			if err != nil {
				failures[i] = errors.New(printable(err.Error()))
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in failures
	reports, failure := append([]diagnosis.Report{}, slices.Concat(replies...)...), errors.Join(failures...)
	for i := range reports {
		reports[i].MapText(printable)
	}
	if failure == nil && len(reports) == 0 && (t.name != "" || t.resource == "node") {
		failure = errors.New("the daemon's answer is empty")
	}
	return reports, failure
}

// localSource queries the daemon on this machine through its Unix socket. It needs no API server.
type localSource struct{ client *http.Client }

func newLocalSource() localSource {
	return localSource{&http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", diagnosis.Socket)
	}}}}
}

func (localSource) namespace() string { return metav1.NamespaceDefault }

func (localSource) nodes(_ context.Context, t target) ([]string, error) {
	if t.resource == "node" && t.name != "" {
		return nil, errors.New("`keelson why node` explains this node, and takes no name; `kubectl keelson why node/NAME` explains any")
	}
	return []string{""}, nil
}

func (l localSource) get(ctx context.Context, _, path string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://keelson"+path, nil)
	if err != nil {
		return nil, err
	}
	reply, err := l.client.Do(request)
	if errors.Is(err, fs.ErrPermission) {
		return nil, errors.New("only root may ask the daemon; use sudo, or `kubectl keelson`")
	} else if err != nil {
		return nil, fmt.Errorf("the daemon does not answer; is it running on this machine? (%w)", errors.Unwrap(err))
	}
	defer func() { _ = reply.Body.Close() }()
	body, err := io.ReadAll(reply.Body)
	if err == nil && reply.StatusCode != http.StatusOK {
		err = errors.New(string(body))
	}
	return body, err
}

// clusterSource queries Keelson nodes through the API server's node proxy.
type clusterSource struct {
	client                 *kube.Client
	defaultNamespace, node string
}

func newClusterSource(kubeconfig, context, node string) (*clusterSource, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context})
	config, err := loader.ClientConfig()
	if err != nil {
		return nil, err
	}
	c := &clusterSource{node: node}
	if c.defaultNamespace, _, err = loader.Namespace(); err != nil {
		return nil, err
	}
	c.client, err = kube.New(config)
	return c, err
}

func (c *clusterSource) namespace() string { return c.defaultNamespace }

func (c *clusterSource) nodes(ctx context.Context, t target) ([]string, error) {
	switch {
	case t.resource == "node" && cmp.Or(t.name, c.node) == "":
		return nil, errors.New("name the node, as in `why node/NAME`")
	case t.resource == "node":
		return []string{cmp.Or(t.name, c.node)}, nil
	case c.node != "":
		return []string{c.node}, nil
	case t.resource == "pods" && t.name != "":
		pod, err := c.client.Pods(t.namespace).Get(ctx, t.name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		} else if pod.Spec.NodeName == "" {
			return nil, unscheduled(pod)
		}
		return []string{pod.Spec.NodeName}, nil
	}
	all, err := c.client.Nodes().List(ctx, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return nil, fmt.Errorf("find the nodes to ask (--node names one): %w", err)
	}
	var names []string
	for _, node := range all.Items {
		if !strings.Contains(node.Status.NodeInfo.KubeletVersion, "+keelson") {
			continue
		}
		if t.resource == "services" && slices.ContainsFunc(node.Status.Conditions, isReady) {
			return []string{node.Name}, nil
		}
		names = append(names, node.Name)
	}
	if len(names) == 0 {
		return nil, errors.New("no node of this cluster runs Keelson")
	} else if t.resource == "services" {
		names = names[:1]
	}
	return names, nil
}

func isReady(c v1.NodeCondition) bool { return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue }

func unscheduled(pod *v1.Pod) error {
	reason := "the scheduler has not looked at it yet"
	if c := podspec.Condition(pod.Status.Conditions, v1.PodScheduled); c != nil && c.Message != "" {
		reason = c.Message
	}
	return fmt.Errorf("pod %s/%s is on no node: %s", pod.Namespace, pod.Name, reason)
}

func (c *clusterSource) get(ctx context.Context, node, path string) ([]byte, error) {
	body, err := c.client.ProxyToNode(ctx, node, path)
	var status metav1.Status
	switch text := strings.TrimSpace(string(body)); {
	case err == nil:
		return body, nil
	case json.Unmarshal(body, &status) == nil:
		return nil, errors.New(status.Message) // an error of the API server itself
	case apierrors.IsNotFound(err):
		return nil, fmt.Errorf("node %s does not run Keelson, or runs a release without this command", node)
	default:
		return nil, fmt.Errorf("node %s: %s", node, cmp.Or(text, err.Error()))
	}
}
