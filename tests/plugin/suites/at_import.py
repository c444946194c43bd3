from models import call_a_faulty_model

EXPECTED = call_a_faulty_model()
