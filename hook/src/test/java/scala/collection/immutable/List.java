package scala.collection.immutable;

/** A stub of Scala's list, with the methods that the hook calls by reflection. */
public abstract class List {
    public abstract Object head();

    public abstract List tail();

    public boolean isEmpty() {
        return this == Nil$.MODULE$;
    }

    public Object last() {
        return tail().isEmpty() ? head() : tail().last();
    }

    public List toList() {
        return this;
    }

    @Override
    public String toString() {
        return isEmpty() ? "Nil" : head() + " :: " + tail();
    }
}
