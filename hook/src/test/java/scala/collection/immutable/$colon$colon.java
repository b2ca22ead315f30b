package scala.collection.immutable;

/** A stub of Scala's non-empty list, which the hook loads by name. */
public final class $colon$colon extends List {
    private final Object head;
    private final List tail;

    public $colon$colon(Object head, List tail) {
        this.head = head;
        this.tail = tail;
    }

    @Override
    public Object head() {
        return head;
    }

    @Override
    public List tail() {
        return tail;
    }
}
