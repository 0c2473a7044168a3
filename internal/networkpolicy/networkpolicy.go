// Package networkpolicy has the JSON form of a NetworkPolicy of networking.k8s.io/v1. Importing k8s.io/api's would
// link all the types of that group, with their protobuf code, which adds half a megabyte to the program.
package networkpolicy

import (
	"encoding/json"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
)

// GroupVersion returns the API that serves policies.
func GroupVersion() schema.GroupVersion {
	return schema.GroupVersion{Group: "networking.k8s.io", Version: "v1"}
}

// AddToScheme registers Policy and List.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypeWithName(GroupVersion().WithKind("NetworkPolicy"), &Policy{})
	scheme.AddKnownTypeWithName(GroupVersion().WithKind("NetworkPolicyList"), &List{})
	metav1.AddToGroupVersion(scheme, GroupVersion())
	return nil
}

// A List is a NetworkPolicyList.
type List struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Policy `json:"items"`
}

// A Policy is a NetworkPolicy.
type Policy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec `json:"spec"`
}

// A Spec is a NetworkPolicySpec.
type Spec struct {
	PodSelector metav1.LabelSelector `json:"podSelector"`
	// PolicyTypes holds "Ingress", "Egress" or both.
	PolicyTypes []string `json:"policyTypes,omitempty"`
	Ingress     []Rule   `json:"ingress,omitempty"`
	Egress      []Rule   `json:"egress,omitempty"`
}

// A Rule has From for ingress, and To for egress.
type Rule struct {
	From  []Peer `json:"from,omitempty"`
	To    []Peer `json:"to,omitempty"`
	Ports []Port `json:"ports,omitempty"`
}

// A Peer is a NetworkPolicyPeer.
type Peer struct {
	PodSelector       *metav1.LabelSelector `json:"podSelector,omitempty"`
	NamespaceSelector *metav1.LabelSelector `json:"namespaceSelector,omitempty"`
	IPBlock           *IPBlock              `json:"ipBlock,omitempty"`
}

// An IPBlock is a CIDR without some others.
type IPBlock struct {
	CIDR   string   `json:"cidr"`
	Except []string `json:"except,omitempty"`
}

// A Port is a NetworkPolicyPort.
type Port struct {
	Protocol v1.Protocol         `json:"protocol,omitempty"`
	Port     *intstr.IntOrString `json:"port,omitempty"`
	EndPort  *int32              `json:"endPort,omitempty"`
}

// Marshal gives the form in which an offline store keeps a policy.
func (p *Policy) Marshal() ([]byte, error) { return json.Marshal(p) }

// Unmarshal reads what Marshal gives.
func (p *Policy) Unmarshal(data []byte) error { return json.Unmarshal(data, p) }

// DeepCopyObject implements runtime.Object.
func (p *Policy) DeepCopyObject() runtime.Object { return copyInto(&Policy{}, p) }

// DeepCopyObject implements runtime.Object.
func (l *List) DeepCopyObject() runtime.Object { return copyInto(&List{}, l) }

func copyInto(to, from runtime.Object) runtime.Object {
	data, err := json.Marshal(from)
	utilruntime.Must(err) // what was read from JSON can be written as JSON
	utilruntime.Must(json.Unmarshal(data, to))
	return to
}
